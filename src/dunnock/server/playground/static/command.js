// The dialog with a command that gives the same text as a request.

import { ask, bodyOf } from "./api.js";
import { byId } from "./dom.js";

async function copy() {
  byId("command").select();
  // The clipboard is absent from pages served by plain HTTP, except on this machine's own address.
  const isCopied = await navigator.clipboard?.writeText(byId("command").value).then(
    () => true,
    () => false,
  );
  byId("copied").textContent = isCopied ? "Copied." : "The browser did not allow it. Copy the selected text.";
}

export async function showCommand(request) {
  const path = `playground/command?${new URLSearchParams({ address: new URL(".", location) })}`;
  const { command = "", note } = await ask(path, bodyOf(request)).catch((error) => ({ note: error.message }));
  byId("command").value = command;
  byId("command").hidden = byId("copy").hidden = !command;
  byId("command-note").textContent = note;
  byId("command-note").className = command ? "" : "error";
  byId("copied").textContent = "";
  byId("copy").onclick = copy;
  byId("command-dialog").showModal();
}
