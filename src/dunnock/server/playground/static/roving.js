// Moving among tokens by keyboard. A text is one stop for Tab, and arrows move within it.

import { origins } from "./answer-view.js";

export function neighbour(token, isForward) {
  const { view, place } = origins.get(token);
  return view.tokens[place + (isForward ? 1 : -1)] ?? null;
}

/** The nearest token on the next line, or on the one before. */
function onOtherLine(token, isDown) {
  const boxOf = (each) => each.getClientRects()[0];
  const from = boxOf(token);
  const distance = (each) => Math.abs(boxOf(each).left - from.left);
  const isApart = (a, b) => Math.abs(a.top - b.top) > a.height / 2;
  let nearest = null;
  for (let each = neighbour(token, isDown); each; each = neighbour(each, isDown)) {
    if (nearest && isApart(boxOf(nearest), boxOf(each))) break;
    if (isApart(from, boxOf(each)) && (!nearest || distance(each) < distance(nearest))) nearest = each;
  }
  return nearest;
}

/** Where a key leads: undefined if it is not a key for moving, and null at the end of the text. */
export function destination(token, key) {
  const { text, tokens } = origins.get(token).view;
  switch (key) {
    case "ArrowRight":
    case "ArrowLeft":
      return neighbour(token, (key === "ArrowRight") !== text.matches(":dir(rtl)"));
    case "ArrowDown":
    case "ArrowUp":
      return onOtherLine(token, key === "ArrowDown");
    case "Home":
      return tokens[0];
    case "End":
      return tokens.at(-1);
    default:
      return undefined;
  }
}

export const hasModifier = (event) => event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;

export function roveWithin(container, open) {
  const on = (type, handle) =>
    container.addEventListener(type, (event) => {
      const token = event.target.closest(".token");
      if (token) handle(token, event);
    });
  on("focusin", (token) => origins.get(token).view.makeTabStop(token));
  on("click", (token) => {
    if (getSelection().isCollapsed) open(token); // or else the drag was to select text
  });
  on("keydown", (token, event) => {
    if (hasModifier(event)) return;
    const next = destination(token, event.key);
    if (event.key === "Enter" || event.key === " ") open(token);
    else if (next === undefined) return;
    next?.focus();
    event.preventDefault();
  });
}
