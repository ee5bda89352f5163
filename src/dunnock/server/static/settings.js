// The form of options, which the server describes. It has a column for each side.

import { byId, element } from "./dom.js";
import { read } from "./values.js";

export const SIDES = ["A", "B"];
const NARROW = ["integer", "number", "flag", "choice"];

function control({ kind, choices, signed }) {
  if (choices) {
    const options = choices.map((choice) => element("option", {}, choice));
    return element("select", {}, element("option", { value: "" }), ...options);
  }
  const plain = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };
  if (kind === "text") return element("textarea", { ...plain, rows: 1 });
  // The keypads for numbers have no minus sign.
  const inputmode = signed ? null : { integer: "numeric", number: "decimal" }[kind];
  return element("input", { ...plain, type: "text", inputmode });
}

class Row {
  constructor(option) {
    const { name, kind, meaning, example } = (this.option = option);
    const hint = element("p", { class: "hint", id: `hint-${name}` }, meaning);
    if (example) hint.append(" As in ", element("code", {}, example));
    this.error = element("p", { class: "error", id: `error-${name}`, role: "alert", hidden: "" });
    this.fields = SIDES.map((side, place) => {
      const field = Object.assign(control(option), { id: `${name}-${side}` });
      field.className = place ? "field for-b" : "field";
      field.setAttribute("aria-describedby", `${hint.id} ${this.error.id}`);
      field.addEventListener("input", () => this.refresh());
      return field;
    });
    const label = element("label", { for: this.fields[0].id }, name);
    const layout = NARROW.includes(kind) ? "option" : "option wide";
    this.element = element("div", { class: layout }, label, ...this.fields, hint, this.error);
  }

  refresh() {
    this.error.hidden = true;
    for (const field of this.fields) {
      field.ariaInvalid = null;
      field.classList.toggle("set", field.value.trim() !== "");
    }
  }

  showDefault(mode, isComparing) {
    const { name, defaults } = this.option;
    this.fields.forEach((field, place) => {
      field.ariaLabel = isComparing ? `${name}, ${SIDES[place]}` : null;
      if (field.options) field.options[0].text = `(${defaults[mode]})`;
      else field.placeholder = defaults[mode] ?? "";
    });
  }

  /** Undefined if the field is empty. */
  value(place) {
    const [field, { name, kind, takes }] = [this.fields[place], this.option];
    if (!field.value.trim()) return undefined;
    const value = read(kind, field.value);
    if (value !== undefined) return value;
    field.ariaInvalid = "true";
    this.error.textContent = `${name} takes ${takes}.`;
    this.error.hidden = false;
    throw new FieldError(field);
  }
}

export class FieldError extends Error {
  constructor(field) {
    super();
    this.field = field;
  }
}

export class Settings {
  #rows;
  #mode;
  #isComparing = false;

  constructor(options) {
    this.#rows = options.map((option) => new Row(option));
    for (const row of this.#rows) byId(row.option.common ? "common" : "rest").append(row.element);
    byId("settings").addEventListener("input", () => this.#refresh());
    byId("reset").addEventListener("click", () => this.#fill(() => ["", ""]));
  }

  /** The second side begins as a copy of the first. */
  show(mode, isComparing) {
    const isNew = isComparing && !this.#isComparing;
    [this.#mode, this.#isComparing] = [mode, isComparing];
    for (const row of this.#rows) row.showDefault(mode, isComparing);
    if (isNew && this.#rows.every(({ fields }) => !fields[1].value)) this.#fill((first) => [first, first]);
    this.#refresh();
  }

  /** The options that are set on a side. Throws a FieldError for one that cannot be read. */
  values(place) {
    const entries = this.#offered().map((row) => [row.option.name, row.value(place)]);
    return Object.fromEntries(entries.filter(([, value]) => value !== undefined));
  }

  reveal(field) {
    byId("filter").value = "";
    this.#refresh();
    if (byId("more").contains(field)) byId("more").open = true;
    field.focus();
  }

  #offered() {
    return this.#rows.filter(({ option }) => this.#mode in option.defaults);
  }

  #fill(valuesFor) {
    for (const row of this.#rows) {
      [row.fields[0].value, row.fields[1].value] = valuesFor(row.fields[0].value);
      row.refresh();
    }
    this.#refresh();
  }

  #refresh() {
    const plain = (text) => text.toLowerCase().replace(/[-_]/g, " ").trim();
    const [offered, sought] = [this.#offered(), plain(byId("filter").value)];
    for (const row of this.#rows) {
      const { name, meaning, common } = row.option;
      row.element.hidden = !offered.includes(row) || !(common || plain(`${name} ${meaning}`).includes(sought));
    }
    const isSet = ({ fields }) => fields.slice(0, this.#isComparing ? 2 : 1).some(({ value }) => value.trim());
    const count = offered.filter((row) => !row.option.common && isSet(row)).length;
    byId("more-count").textContent = count ? `${count} set` : "";
  }
}
