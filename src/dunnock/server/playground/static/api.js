// Talking to the server: its key, its errors and its event streams.

import { askForKey, keptKey } from "./key.js";

const LONGEST_STINT = 30; // milliseconds

/** A BigInt is written in full, as a seed may be too large for a Number. */
export function toJson(value) {
  if (typeof value === "bigint") return String(value);
  if (Array.isArray(value)) return `[${value.map(toJson)}]`;
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value).map(([key, each]) => `${toJson(key)}:${toJson(each)}`)}}`;
}

/** A request as the API takes it. In a chat, the number of alternatives has another name. */
export function bodyOf({ options: { logprobs, ...options }, ...rest }) {
  if (logprobs === undefined) return { ...rest, ...options };
  return { ...rest, ...options, ...(rest.messages ? { logprobs: true, top_logprobs: logprobs } : { logprobs }) };
}

async function send(path, body, signal) {
  const key = keptKey();
  const headers = new Headers(body ? { "Content-Type": "application/json" } : {});
  if (key) headers.set("Authorization", `Bearer ${key}`);
  const request = { method: body ? "POST" : "GET", headers, body: body && toJson(body), signal };
  const response = await fetch(path, request).catch(() => {
    throw new Error("The server did not answer. Check that dunnock serve is still running.");
  });
  if (response.ok) return response;
  if (response.status === 401 && (key !== keptKey() || (await askForKey()))) {
    return send(path, body, signal);
  }
  const failure = await response.json().catch(() => null);
  throw new Error(failure?.error?.message ?? `The server answered with status ${response.status}.`);
}

export async function ask(path, body) {
  return (await send(path, body)).json();
}

/** The objects of a stream of server-sent events. */
export async function* stream(path, body, signal) {
  const response = await send(path, { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let [unfinished, rested] = ["", performance.now()];
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the text ended.");
    // A tiny model can write faster than this reads, and the page must still hear of Stop.
    if (!document.hidden && performance.now() - rested > LONGEST_STINT) {
      await new Promise((resolve) => setTimeout(resolve));
      rested = performance.now();
    }
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
