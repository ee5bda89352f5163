// An answer on the page: a span for each piece, and a line of figures.

import { element } from "./dom.js";
import { bandOf, counted, percent, probabilityOf, spelling, whole } from "./format.js";

const ENDINGS = {
  stop: "Ended by itself or at a stop",
  length: "Reached the length limit",
  cancelled: "Stopped",
  failed: "Cut short",
};

/** For each token's span: its `piece`, its `answer` and its `turn`. */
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
  // A character with no shape gets a mark, so that there is something to see and to click.
  for (const part of text.split(/([\p{Cc}\p{Bidi_Control}\u200b\ufeff])/u).filter(Boolean)) {
    if (/^[^\P{Cc}\t]|^[\p{Bidi_Control}\u200b\ufeff]/u.test(part)) {
      span.append(element("span", { "data-mark": part === "\n" ? "↵" : "·" }));
    }
    span.append(part);
  }
  return span;
}

function figures({ ending, steps, given }) {
  const { reason, seed, timing } = ending;
  const count = steps.length - given;
  const decoded = count - 1; // the first token comes with the prefill
  const parts = [ENDINGS[reason] ?? reason, counted(count, given ? "more token" : "token")];
  if (decoded > 0 && timing?.decode_seconds) parts.push(`${whole(decoded / timing.decode_seconds)} a second`);
  if (timing?.drafted) parts.push(`${whole(timing.accepted)} of ${whole(timing.drafted)} drafted accepted`);
  if (seed != null) parts.push(`seed ${seed}`);
  return parts.join(" · ");
}

export class AnswerView {
  #shown = 0;
  #hasTabStop = false;

  /** `opening` is a prompt that the text simply continues. */
  constructor(answer, turn, opening) {
    this.answer = answer;
    this.turn = turn;
    const prompt = opening ? element("span", { class: "prompt" }, opening) : null;
    const attributes = { class: "text", role: "group", "aria-label": "The model’s text" };
    this.text = element("div", { ...attributes, "aria-describedby": "token-keys", dir: "auto" }, prompt);
    this.figures = element("p", { class: "hint figures" });
    this.element = element("div", { class: "answer" }, this.text, this.figures);
  }

  /** Adds only what is new, so a long text costs no more a token than a short one. */
  update() {
    const { answer, turn } = this;
    answer.place();
    for (; this.#shown < answer.pieces.length; this.#shown++) {
      const piece = answer.pieces[this.#shown];
      if (piece.gap) this.text.append(piece.gap);
      if (!piece.steps.length) {
        this.text.append(piece.text);
        continue;
      }
      const span = tokenSpan(piece);
      if (!this.#hasTabStop) span.tabIndex = 0;
      this.#hasTabStop = true;
      origins.set(span, { piece, answer, turn });
      this.text.append(span);
    }
    this.element.ariaBusy = String(!answer.ending);
    this.figures.textContent = answer.ending ? figures(answer) : "";
  }
}
