// An answer on the page: a span for each piece, and a line of figures.

import { element } from "./dom.js";
import { bandOf, counted, percent, probabilityOf, spelling, whole } from "./format.js";

const ENDINGS = {
  stop: "Finished",
  length: "Reached the length limit",
  cancelled: "Stopped",
  failed: "Cut short",
};

// Each of these gets a mark, so that there is something to see and to click.
const SHAPELESS = /((?!\t)[\p{Cc}\p{Bidi_Control}\u200b\ufeff])/u;

// A line breaks before such a token's space, so that it stays in one piece. Other scripts are left
// alone, as that style stops their letters joining those of the next token.
const WORD = /^ [!-~\p{Script=Latin}\p{Script=Greek}\p{Script=Cyrillic}]{1,20}$/u;

// A browser lays out a whole block again when it grows, so a long text is several. A block ends at
// a newline if it can. These count tokens.
const [SHORTEST_BLOCK, LONGEST_BLOCK, TOKENS_A_LINE] = [100, 1000, 16];

/** For each token's span: its `piece`, its `view`, and its `place` among the view's tokens. */
export const origins = new WeakMap();

function tokenSpan({ text, steps }) {
  const probability = steps.reduce((product, step) => product * probabilityOf(step.chosen), 1);
  const spelled = steps.map((step) => spelling(step.chosen)).join("");
  const span = element("span", {
    class: "token",
    role: "button",
    tabindex: -1,
    "aria-haspopup": "dialog",
    "aria-label": `${/[\p{L}\p{N}]/u.test(text) ? text.trim() : spelled}, ${percent(probability)}`,
    "data-band": bandOf(probability),
  });
  span.classList.toggle("picked", steps.some((step) => step.isPicked));
  if (!text) {
    span.classList.add("unsaid");
    span.dataset.mark = spelled;
  }
  for (const part of text.split(SHAPELESS).filter(Boolean)) {
    if (SHAPELESS.test(part)) span.append(element("span", { "data-mark": part === "\n" ? "↵" : "·" }));
    span.append(part);
  }
  return span;
}

function figures({ ending, steps, given }, { draft }) {
  const { reason, seed, timing } = ending;
  const count = steps.length - given;
  const decoded = count - 1; // the first token comes with the prefill
  const parts = [ENDINGS[reason] ?? reason, counted(count, given ? "more token" : "token")];
  if (decoded > 0 && timing?.decode_seconds) parts.push(`${whole(decoded / timing.decode_seconds)} a second`);
  if (draft && timing) parts.push(`${whole(timing.accepted)} of ${whole(timing.drafted)} guesses right`);
  if (seed != null) parts.push(`seed ${seed}`);
  return parts.map((part) => part.replaceAll(" ", "\u00a0")).join("\u00a0· ");
}

export class AnswerView {
  /** Their spans, in order. */
  tokens = [];
  #shown = 0;
  #block;
  #blockStart = 0;
  #tabStop = null;

  /** `opening` is a prompt that the text simply continues. */
  constructor(answer, turn, opening) {
    this.answer = answer;
    this.turn = turn;
    this.#block = element("span", { class: "block" }, opening ? element("span", { class: "prompt" }, opening) : null);
    const attributes = { class: "text", role: "group", "aria-label": "The model’s text" };
    this.text = element("div", { ...attributes, "aria-describedby": "token-keys", dir: "auto" }, this.#block);
    this.figures = element("p", { class: "hint figures" });
    this.element = element("div", { class: "answer" }, this.text, this.figures);
  }

  /** Adds what is new. */
  update() {
    const { answer } = this;
    answer.place();
    for (; this.#shown < answer.pieces.length; this.#shown++) this.#add(answer.pieces[this.#shown]);
    this.element.ariaBusy = String(!answer.ending);
    this.figures.textContent = answer.ending ? figures(answer, this.turn.request.options) : "";
  }

  /** The whole text is one stop for Tab. */
  makeTabStop(token) {
    if (this.#tabStop) this.#tabStop.tabIndex = -1;
    this.#tabStop = token;
    token.tabIndex = 0;
  }

  #add(piece) {
    const length = this.#shown - this.#blockStart;
    const isNewLine = length >= SHORTEST_BLOCK && this.answer.pieces[this.#shown - 1].text.endsWith("\n");
    if (isNewLine || length >= LONGEST_BLOCK) {
      this.#block.style.setProperty("--lines", Math.ceil(length / TOKENS_A_LINE));
      this.#blockStart = this.#shown;
      this.text.append((this.#block = element("span", { class: "block" })));
    }
    if (piece.gap) this.#block.append(piece.gap);
    if (!piece.steps.length) return this.#block.append(piece.text);
    const span = tokenSpan(piece);
    origins.set(span, { piece, view: this, place: this.tokens.length });
    this.tokens.push(span);
    if (!this.#tabStop) this.makeTabStop(span);
    if (WORD.test(piece.text)) {
      span.classList.add("word");
      this.#block.append(element("wbr"));
    }
    this.#block.append(span);
  }
}
