// One side: its turns, the request that is running, and the way back from a change of token.

import { toJson } from "./api.js";
import { showCommand } from "./command.js";
import { announce, button, element } from "./dom.js";
import { Following } from "./following.js";
import { Turn } from "./turn.js";

export class Pane {
  /** Each mode keeps its own turns, and the earlier ones that Undo goes back to. */
  #threads = { complete: { turns: [], earlier: [] }, chat: { turns: [], earlier: [] } };
  #thread = this.#threads.complete;
  #running = null;
  #model;
  #onChange;
  #summary = element("p", { class: "summary" });
  #list = element("div", { class: "turns", tabindex: -1 });
  #following = new Following(this.#list);
  #back = button("Undo", () => this.#undo());
  #command = button("Command line", () => showCommand(this.#last.request));

  /** `onChange` is called when a request starts or ends, and when the turns are replaced. */
  constructor(model, side, onChange) {
    this.#model = model;
    this.#onChange = onChange;
    this.#back.title = "Go back to the text that this one replaced";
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
    this.#thread.earlier = [];
    return this.#run(new Turn(this.#model, { prompt, options }), []);
  }

  /** With no text, the last message is answered again. */
  say(system, text, options) {
    const turns = [...this.#thread.turns];
    const isAgain = !text.trim();
    if (isAgain && (this.isRunning || !turns.length)) return null;
    const message = isAgain ? turns.pop().message : { role: "user", content: text };
    // A turn that failed or said nothing is no part of the conversation.
    const before = turns.filter((turn) => !turn.hasFailed && turn.reply !== "");
    const messages = [
      ...(system.trim() ? [{ role: "system", content: system }] : []),
      ...before.flatMap((turn) => [turn.message, { role: "assistant", content: turn.reply }]),
      message,
    ];
    this.#thread.earlier = isAgain ? [...this.#thread.earlier, this.#thread.turns] : [];
    return this.#run(new Turn(this.#model, { messages, options }), before);
  }

  /** A side that has no conversation takes up the other's, so that both answer the same one. */
  join(other) {
    if (this.#last) return;
    const ended = other.#thread.turns.filter((turn) => !turn.hasFailed && turn.views[0].answer.ending);
    this.#replace(ended.map((turn) => turn.copy()));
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
    (branch.views[0].tokens.at(-1) ?? this.#list).focus();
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
      turn.draw();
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
    this.#following.restart();
    // The seed is shown under the text. The length comes last, as it tells two sides apart least.
    const { seed, max_tokens, ...options } = this.#last?.request.options ?? {};
    const given = Object.entries({ ...options, max_tokens }).filter(([, value]) => value !== undefined);
    const set = given.map(([name, value]) => `${name} ${toJson(value)}`);
    const summary = this.#last ? set.join(", ") || "Default settings" : "Output";
    this.#summary.textContent = this.#summary.title = summary;
    this.#back.hidden = !this.#thread.earlier.length;
    this.#command.disabled = !this.#last || this.#last.isEndedByHand;
    this.#onChange({ isReplaced: true });
  }
}
