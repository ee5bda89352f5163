// The panel that shows how a token was chosen, and lets the text go on from another.

import { origins } from "./answer-view.js";
import { byId, element } from "./dom.js";
import { percent, probabilityOf, spelling, visible, whole } from "./format.js";
import { destination, hasModifier, neighbour } from "./roving.js";

const MARGIN = 8;

function share(probability) {
  const bar = element("span", { class: "bar" });
  bar.style.setProperty("--share", `${100 * probability}%`);
  return element("span", { class: "share" }, bar, percent(probability));
}

function contenderButton(contender, isChosen) {
  const { token, chance, removed_by: stage } = contender;
  const [spelled, probability] = [spelling(contender), probabilityOf(contender)];
  const fate = stage ? `cut by ${stage}` : percent(chance);
  return element(
    "button",
    {
      type: "button",
      class: "contender",
      "aria-current": isChosen ? "true" : null,
      "aria-label": `Continue from ${spelled}: model ${percent(probability)}, ${stage ? "" : "chance "}${fate}`,
    },
    element("span", { class: "spelling" }, element("bdi", {}, spelled), element("small", {}, `${token}`)),
    share(probability),
    element("span", { class: stage && "cut" }, fate),
  );
}

function stepSection({ chosen, alternatives, stages }, title, choose) {
  const isListed = alternatives.some(({ token }) => token === chosen.token);
  const rows = (isListed ? alternatives : [...alternatives, chosen]).map((contender) => {
    const row = contenderButton(contender, contender.token === chosen.token);
    row.addEventListener("click", () => choose(contender));
    return row;
  });
  const columns = ["Token and id", "Model", "After samplers"].map((name) => element("span", {}, name));
  const left = stages.map(({ name, left }) => element("li", {}, `${name} `, element("b", {}, whole(left))));
  return element(
    "section",
    { class: "step" },
    title && element("h3", {}, title),
    element("div", { class: "columns hint", "aria-hidden": "true" }, ...columns),
    ...rows,
    left.length ? element("ol", { class: "stages" }, element("li", {}, "Tokens left after"), ...left) : null,
  );
}

export class Panel {
  #token = null;
  #box = byId("panel");
  #onChoice;

  /** `onChoice` gets the token's `turn` and `answer`, the step's number, and the contender. */
  constructor(onChoice) {
    this.#onChoice = onChoice;
    byId("panel-close").addEventListener("click", () => this.close({ refocus: true }));
    byId("panel-previous").addEventListener("click", () => this.open(neighbour(this.#token, false)));
    byId("panel-next").addEventListener("click", () => this.open(neighbour(this.#token, true)));
    this.#box.addEventListener("keydown", (event) => this.#onKey(event));
    document.addEventListener("click", (event) => {
      const isNear = event.composedPath().some((node) => node === this.#box || node === this.#token);
      if (!isNear) this.close();
    });
    for (const type of ["scroll", "resize"]) addEventListener(type, () => this.#position(), true);
  }

  get isOpen() {
    return this.#token !== null;
  }

  open(token) {
    if (!token) return;
    this.#token?.removeAttribute("aria-expanded");
    this.#token = token;
    token.ariaExpanded = "true";
    const { piece, view } = origins.get(token);
    view.makeTabStop(token);
    const { first, steps } = piece;
    const isSplit = steps.length > 1;
    const sections = steps.map((step, offset) =>
      stepSection(step, isSplit ? `Part ${offset + 1} of ${steps.length}` : null, (contender) => {
        this.close();
        this.#onChoice(view.turn, view.answer, first + offset, contender);
      }),
    );
    const hint = `${piece.text ? "" : "This token is not part of the text. "}Choose a token to continue from it.`;
    byId("panel-steps").replaceChildren(...sections, element("p", { class: "hint" }, hint));
    byId("panel-title").replaceChildren(
      isSplit ? `Tokens ${first + 1}–${first + steps.length}, which make ` : `Token ${first + 1}`,
      element("bdi", {}, isSplit ? visible(piece.text) : ""),
    );
    this.#box.hidden = false;
    document.body.style.setProperty("--panel-height", `${this.#box.offsetHeight}px`);
    token.scrollIntoView({ block: "nearest" });
    this.#position();
    this.#box.querySelector("[aria-current]").focus();
  }

  close({ refocus = false } = {}) {
    const token = this.#token;
    this.#token = null;
    this.#box.hidden = true;
    token?.removeAttribute("aria-expanded");
    if (refocus) token?.focus();
  }

  /** Below the token, or above it if there is more room there. On a phone, CSS ignores this. */
  #position() {
    if (!this.#token) return;
    const { top, bottom, left } = this.#token.getBoundingClientRect();
    const box = this.#box;
    const set = (name, pixels) => box.style.setProperty(name, `${pixels}px`);
    const list = byId("panel-steps");
    const rightmost = byId("panes").getBoundingClientRect().right;
    const wanted = box.offsetHeight - list.clientHeight + list.scrollHeight;
    const [above, below] = [top - 2 * MARGIN, innerHeight - bottom - 2 * MARGIN];
    const isBelow = wanted <= below || below >= above;
    set("--room", isBelow ? below : above);
    const wantedTop = isBelow ? bottom + MARGIN : top - MARGIN - box.offsetHeight;
    set("--top", Math.max(MARGIN, Math.min(wantedTop, innerHeight - box.offsetHeight - MARGIN)));
    set("--left", Math.max(MARGIN, Math.min(left - 2 * MARGIN, rightmost - box.offsetWidth)));
  }

  #onKey(event) {
    const cycle = (selector, isForward) => {
      const stops = [...this.#box.querySelectorAll(selector)];
      const place = stops.indexOf(document.activeElement);
      stops.at(isForward ? (place + 1) % stops.length : Math.max(place, 0) - 1).focus();
    };
    if (event.key === "Tab") cycle("button", !event.shiftKey);
    else if (hasModifier(event)) return;
    else if (event.key === "ArrowDown" || event.key === "ArrowUp") cycle(".contender", event.key === "ArrowDown");
    else if (event.key === "ArrowLeft" || event.key === "ArrowRight") this.open(destination(this.#token, event.key));
    else return;
    event.preventDefault();
  }
}
