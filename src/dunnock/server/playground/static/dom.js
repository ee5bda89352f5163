// Making and finding elements. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

/** An attribute that is null or undefined is left out, and so is such a child. */
export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) made.setAttribute(name, value);
  }
  made.append(...children.filter((child) => child != null));
  return made;
}

export function button(label, action) {
  const made = element("button", { type: "button", class: "quiet" }, label);
  made.addEventListener("click", action);
  return made;
}

/** For screen readers. */
export function announce(message) {
  byId("announcer").textContent = message;
}
