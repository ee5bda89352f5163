// Puts the page together, and turns what is typed into requests.

import { ask } from "./api.js";
import { byId, element } from "./dom.js";
import { BANDS } from "./format.js";
import { Pane } from "./pane.js";
import { Panel } from "./panel.js";
import { roveWithin } from "./roving.js";
import { Settings, SIDES } from "./settings.js";

const WORDS = {
  complete: { label: "Prompt", placeholder: "Write a prompt", run: "Run", keys: "Ctrl+Enter", clear: "Clear output" },
  chat: { label: "Message", placeholder: "Write a message", run: "Send", keys: "Enter", clear: "New chat" },
};

class Playground {
  #model;
  #settings;
  #panes;
  #panel = new Panel((turn, ...choice) => {
    this.#panes.find((pane) => pane.element.contains(turn.element)).branch(turn, ...choice);
  });

  constructor(model) {
    this.#model = model;
    this.#settings = new Settings(model.options);
    this.#panes = SIDES.map((side) => new Pane(model, side, (news) => this.#refresh(news)));
    document.title = `${model.name} · Dunnock`;
    byId("model-name").textContent = model.name;
    byId("model-facts").textContent = model.facts.join(" · ");
    byId("legend").append(...BANDS.map(({ label }, band) => element("li", { "data-band": band }, label)));
    byId("panes").append(...this.#panes.map((pane) => pane.element));
    byId("app").hidden = byId("show-settings").hidden = false;
    this.#listen();
    this.#showMode();
    byId("prompt").focus();
  }

  get #mode() {
    return document.querySelector('[name="mode"]:checked').value;
  }

  get #shown() {
    return this.#panes.slice(0, byId("compare").checked ? 2 : 1);
  }

  #listen() {
    roveWithin(byId("panes"), (token) => this.#panel.open(token));
    document.querySelector(".modes").addEventListener("change", () => this.#showMode());
    byId("compare").addEventListener("change", () => this.#showSides());
    byId("stop").addEventListener("click", () => this.#stop());
    byId("clear").addEventListener("click", () => this.#panes.forEach((pane) => pane.clear()));
    byId("show-settings").addEventListener("click", () => this.#showSettings());
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#send();
    });
    document.addEventListener("keydown", (event) => this.#onKey(event));
  }

  #onKey(event) {
    if (event.isComposing || document.querySelector("dialog[open]")) return;
    if (event.key === "Escape") {
      if (this.#panel.isOpen) this.#panel.close({ refocus: true });
      else this.#stop();
    }
    const sends = this.#mode === "chat" && event.target === byId("prompt") && !event.shiftKey;
    if (event.key === "Enter" && (sends || event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      this.#send();
    }
  }

  #showMode() {
    const mode = this.#mode;
    const { label, placeholder, run, keys, clear } = WORDS[mode];
    byId("prompt-label").textContent = label;
    byId("prompt").placeholder = placeholder;
    byId("run").textContent = run;
    byId("clear").textContent = clear;
    byId("keys").textContent = `${keys} to ${run.toLowerCase()}`;
    byId("mode-note").textContent = this.#model.notes[mode] ?? "";
    byId("system-part").hidden = mode !== "chat";
    for (const pane of this.#panes) pane.show(mode);
    this.#showSides();
  }

  #showSides() {
    const isComparing = byId("compare").checked;
    document.body.classList.toggle("comparing", isComparing);
    this.#settings.show(this.#mode, isComparing);
    const [first, second] = this.#panes;
    if (!isComparing) second.stop();
    else if (this.#mode === "chat") second.join(first);
  }

  /** Only a narrow page has to choose between the settings and the text. */
  #showSettings(isShown) {
    byId("show-settings").ariaExpanded = String(document.body.classList.toggle("setting", isShown));
  }

  #refresh({ isReplaced = false } = {}) {
    if (isReplaced) this.#panel.close();
    const isIdle = !this.#panes.some((pane) => pane.isRunning);
    if (isIdle && document.activeElement === byId("stop")) byId("run").focus();
    byId("stop").disabled = isIdle;
  }

  #stop() {
    for (const pane of this.#panes) pane.stop();
  }

  async #send() {
    const unreadable = this.#settings.firstUnreadable();
    this.#showSettings(Boolean(unreadable));
    if (unreadable) return this.#settings.reveal(unreadable);
    // Both sides get one seed, so that only their settings make them differ.
    const drawn = this.#model.seed === null ? { seed: crypto.getRandomValues(new Uint32Array(1))[0] } : {};
    const text = byId("prompt").value;
    const isChat = this.#mode === "chat";
    if (isChat) byId("prompt").value = "";
    const turns = await Promise.all(
      this.#shown.map((pane, place) => {
        const options = { ...drawn, ...this.#settings.values(place) };
        return isChat ? pane.say(byId("system").value, text, options) : pane.complete(text, options);
      }),
    );
    // A message that nobody answered is handed back.
    if (isChat && turns.every((turn) => turn?.hasFailed)) byId("prompt").value ||= text;
  }
}

try {
  new Playground(await ask("playground/model"));
} catch (error) {
  byId("failure").textContent = `${error.message} Reload the page to try again.`;
  byId("failure").hidden = false;
}
