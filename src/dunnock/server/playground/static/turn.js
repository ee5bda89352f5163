// One request and its answers. A request has a `prompt` or `messages`, `options` and maybe a `prefill`.

import { Answer } from "./answer.js";
import { AnswerView } from "./answer-view.js";
import { bodyOf, stream } from "./api.js";
import { element } from "./dom.js";

export class Turn {
  /** By the number of the sample. */
  views = [];
  hasFailed = false;
  /** Whether a stop token was picked to end it, so that its request was never sent. */
  isEndedByHand = false;
  #model;
  #begin;

  /** `begin` gives each sample's answer as it is before the server adds to it. */
  constructor(model, request, begin = () => new Answer()) {
    this.request = request;
    this.#model = model;
    this.#begin = begin;
    const asked = this.message?.content ?? (this.#isContinuation ? null : request.prompt);
    const bubble = asked ? element("div", { class: "asked", dir: "auto" }, asked) : null;
    this.element = element("article", { class: "turn" }, bubble);
    this.#view(0).update();
  }

  get message() {
    return this.request.messages?.at(-1);
  }

  get reply() {
    return this.views[0].answer.text;
  }

  /** Whether the text simply carries on from the prompt. */
  get #isContinuation() {
    const { messages, options } = this.request;
    if (messages) return false;
    return options.template ? options.template === "{prompt}" : this.#model.continues;
  }

  #view(sample) {
    while (this.views.length <= sample) {
      const view = new AnswerView(this.#begin(), this, this.#isContinuation ? this.request.prompt : "");
      this.views.push(view);
      this.element.append(view.element);
    }
    return this.views[sample];
  }

  /** Calls `onNews` when there is more to `draw`. A failure is shown in the turn, not thrown. */
  async run(signal, onNews) {
    const { messages, options } = this.request;
    const path = messages ? "v1/chat/completions" : "v1/completions";
    const body = { model: this.#model.name, ...bodyOf(this.request), explain: true };
    try {
      for await (const event of stream(path, body, signal)) {
        for (const choice of event.choices) {
          const { answer } = this.#view(choice.index);
          answer.add(choice.text ?? choice.delta?.content ?? "", choice.steps ?? []);
          const { finish_reason: reason, seed, timing } = choice;
          // The seed as it was sent, since a large one does not survive being read as a Number.
          if (reason) answer.ending = { reason, timing, seed: options.seed ?? this.#model.seed ?? seed };
        }
        onNews();
      }
    } catch (error) {
      this.hasFailed = !signal.aborted;
      if (this.hasFailed) this.element.append(element("p", { class: "error", role: "alert" }, error.message));
    }
    for (const { answer, element: shown } of this.views) {
      answer.ending ??= { reason: this.hasFailed ? "failed" : "cancelled", seed: options.seed };
      shown.hidden = this.hasFailed && !answer.steps.length;
    }
  }

  /** Only its first sample, which is the one that a conversation goes on from. */
  copy() {
    const { isEndedByHand, request, views } = this;
    return Object.assign(new Turn(this.#model, request, () => views[0].answer), { isEndedByHand });
  }

  draw() {
    for (const view of this.views) view.update();
  }
}
