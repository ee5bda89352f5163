// The form of options, which the server describes. It has a column for each side.

import { ask, bodyOf } from "./api.js";
import { byId, element } from "./dom.js";
import { read } from "./values.js";

export const SIDES = ["A", "B"];
const NARROW = ["integer", "number", "flag"];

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
    const { name, meaning, example } = (this.option = option);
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
    const layout = NARROW.includes(option.kind) ? "option" : "option wide";
    this.element = element("div", { class: layout }, label, ...this.fields, hint, this.error);
  }

  refresh() {
    this.error.hidden = true;
    this.fields.forEach((field, place) => {
      field.ariaInvalid = null;
      field.classList.toggle("set", this.isSet(place));
    });
  }

  nameSides(isComparing) {
    this.fields.forEach((field, place) => {
      field.ariaLabel = isComparing ? `${this.option.name}, ${SIDES[place]}` : null;
    });
  }

  showDefault(place, text) {
    const field = this.fields[place];
    if (field.options) field.options[0].text = `(${text})`;
    else field.placeholder = text;
  }

  isSet(place) {
    return this.fields[place].value.trim() !== "";
  }

  /** Undefined if the field is empty, or cannot be read. */
  value(place) {
    return this.isSet(place) ? read(this.option.kind, this.fields[place].value) : undefined;
  }

  complain(place) {
    this.fields[place].ariaInvalid = "true";
    this.error.textContent = `${this.option.name} takes ${this.option.takes}.`;
    this.error.hidden = false;
  }
}

export class Settings {
  #rows;
  #mode;
  #places = [0];
  #lastAsked = 0;

  constructor(options) {
    this.#rows = options.map((option) => new Row(option));
    for (const row of this.#rows) byId(row.option.common ? "common" : "rest").append(row.element);
    byId("settings").addEventListener("input", () => this.#refresh());
    byId("reset").addEventListener("click", () => this.#fill(() => ["", ""]));
  }

  /** The second side begins as a copy of the first. */
  show(mode, isComparing) {
    const isNew = isComparing && this.#places.length === 1 && !this.#rows.some((row) => row.isSet(1));
    this.#mode = mode;
    this.#places = isComparing ? [0, 1] : [0];
    for (const row of this.#rows) row.nameSides(isComparing);
    if (isNew) this.#fill((first) => [first, first]);
    else this.#refresh();
  }

  /** The options that are set on a side. */
  values(place) {
    const entries = this.#offered.map((row) => [row.option.name, row.value(place)]);
    return Object.fromEntries(entries.filter(([, value]) => value !== undefined));
  }

  /** Marks the fields that cannot be read, and gives the first. */
  firstUnreadable() {
    const unreadable = [];
    for (const row of this.#offered) {
      for (const place of this.#places.filter((each) => row.isSet(each) && row.value(each) === undefined)) {
        row.complain(place);
        unreadable.push(row.fields[place]);
      }
    }
    return unreadable[0];
  }

  reveal(field) {
    byId("filter").value = "";
    this.#refresh();
    if (byId("more").contains(field)) byId("more").open = true;
    field.focus();
    field.parentElement.scrollIntoView({ block: "center" });
  }

  get #offered() {
    return this.#rows.filter(({ option }) => option.modes.includes(this.#mode));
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
    const [offered, sought] = [this.#offered, plain(byId("filter").value)];
    for (const row of this.#rows) {
      const { name, meaning, common } = row.option;
      row.element.hidden = !offered.includes(row) || !(common || plain(`${name} ${meaning}`).includes(sought));
    }
    const set = offered.filter((row) => !row.option.common && this.#places.some((place) => row.isSet(place)));
    byId("more-count").textContent = set.length ? `${set.length} set` : "";
    this.#askForDefaults();
  }

  /** Defaults give way to what is set, by rules that only the server knows. */
  async #askForDefaults() {
    const asked = ++this.#lastAsked;
    const sample = this.#mode === "chat" ? { messages: [{ role: "user", content: "" }] } : {};
    const answers = await Promise.allSettled(
      this.#places.map((place) => ask("playground/defaults", bodyOf({ ...sample, options: this.values(place) }))),
    );
    if (asked !== this.#lastAsked) return;
    const complaints = [];
    answers.forEach(({ value, reason }, place) => {
      if (reason) complaints.push(`${answers.length > 1 ? `${SIDES[place]}: ` : ""}${reason.message}`);
      else for (const row of this.#rows) row.showDefault(place, value.defaults[row.option.name]);
    });
    byId("conflict").textContent = complaints.join("\n");
    byId("conflict").hidden = !complaints.length;
  }
}
