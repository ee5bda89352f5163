// One side: its turns, the request that is running, and the way back from a change of token.

import { toJson } from "./api.js";
import { showCommand } from "./command.js";
import { announce, button, element } from "./dom.js";
import { Turn } from "./turn.js";

const NEAR_THE_END = 48; // pixels

export class Pane {
  /** Each mode keeps its own turns, and those from before each change of token. */
  #threads = { complete: { turns: [], earlier: [] }, chat: { turns: [], earlier: [] } };
  #thread = this.#threads.complete;
  #running = null;
  #model;
  #onChange;
  #summary = element("p", { class: "summary" });
  #list = element("div", { class: "turns" });
  #back = button("Undo", () => this.#undo());
  #command = button("Command line", () => showCommand(this.#last.request));

  /** `onChange` is called when a request starts or ends, and when the turns are replaced. */
  constructor(model, side, onChange) {
    this.#model = model;
    this.#onChange = onChange;
    this.#back.title = "Go back to the text before the last change of token";
    const badge = element("span", { class: "side for-b", "data-side": side }, side);
    const head = element("div", { class: "pane-head" }, badge, this.#summary, this.#back, this.#command);
    const attributes = { class: side === "A" ? "pane" : "pane for-b", "aria-label": `Output ${side}` };
    this.element = element("section", attributes, head, this.#list);
  }

  get isRunning() {
    return this.#running !== null;
  }

  get #last() {
    return this.#thread.turns.at(-1);
  }

  show(mode) {
    this.stop();
    this.#thread = this.#threads[mode];
    this.#replace(this.#thread.turns);
  }

  stop() {
    this.#running?.abort();
    this.#running = null;
  }

  clear() {
    this.stop();
    this.#thread.earlier = [];
    this.#replace([]);
  }

  /** Gives its turn, once that has ended. So does `say`. */
  complete(prompt, options) {
    return this.#send({ prompt, options }, []);
  }

  /** With no text, the last message is answered again. */
  say(system, text, options) {
    const turns = [...this.#thread.turns];
    const message = text.trim() ? { role: "user", content: text } : turns.pop()?.message;
    if (!message) return null;
    // A turn that failed or said nothing is no part of the conversation.
    const before = turns.filter((turn) => !turn.hasFailed && turn.reply !== "");
    const messages = [
      ...(system.trim() ? [{ role: "system", content: system }] : []),
      ...before.flatMap((turn) => [turn.message, { role: "assistant", content: turn.reply }]),
      message,
    ];
    return this.#send({ messages, options }, before);
  }

  #send(request, before) {
    this.#thread.earlier = [];
    return this.#run(new Turn(this.#model, request), before);
  }

  /** Goes on from another token, with the turn's own settings. Later turns no longer follow. */
  branch(turn, answer, index, contender) {
    const { turns, earlier } = this.#thread;
    const { messages, options } = turn.request;
    const ends = options.stop_tokens ?? this.#model.ends[messages ? "chat" : "complete"];
    const ignoresEnds = options.ignore_eos ?? this.#model.ignores_ends;
    const isEnd = !ignoresEnds && (ends.includes(contender.token) || ends.includes(contender.text));
    const prefill = [...answer.steps.slice(0, index).map(({ chosen }) => chosen.token), contender.token];
    const branch = new Turn(this.#model, { ...turn.request, prefill }, () => answer.branch(index, contender, isEnd));
    branch.isEndedByHand = isEnd;
    this.stop();
    earlier.push(turns);
    const before = turns.slice(0, turns.indexOf(turn));
    if (isEnd) this.#replace([...before, branch]);
    else this.#run(branch, before);
    [...branch.element.querySelectorAll(".picked")].at(-1)?.focus();
  }

  #undo() {
    this.stop();
    this.#replace(this.#thread.earlier.pop());
    if (this.#back.hidden) this.#command.focus();
  }

  async #run(turn, before) {
    this.stop();
    const running = (this.#running = new AbortController());
    this.#replace([...before, turn]);
    let frame = null;
    const draw = () => {
      frame = null;
      const list = this.#list;
      const follows = list.scrollHeight - list.scrollTop - list.clientHeight < NEAR_THE_END;
      turn.draw();
      if (follows && !list.querySelector("[aria-expanded]")) list.scrollTop = list.scrollHeight;
    };
    await turn.run(running.signal, () => (frame ??= requestAnimationFrame(draw)));
    cancelAnimationFrame(frame);
    draw();
    if (this.#running === running) this.#running = null;
    if (!turn.hasFailed) announce(turn.views[0].figures.textContent);
    this.#onChange();
    return turn;
  }

  #replace(turns) {
    this.#thread.turns = turns;
    this.#list.replaceChildren(...turns.map((turn) => turn.element));
    this.#list.scrollTop = this.#list.scrollHeight;
    const { seed, ...options } = this.#last?.request.options ?? {};
    const set = Object.entries(options).map(([name, value]) => `${name} ${toJson(value)}`);
    const summary = this.#last ? set.join(", ") || "Default settings" : "Output";
    this.#summary.textContent = this.#summary.title = summary;
    this.#back.hidden = !this.#thread.earlier.length;
    this.#command.disabled = !this.#last || this.#last.isEndedByHand;
    this.#onChange({ isReplaced: true });
  }
}
