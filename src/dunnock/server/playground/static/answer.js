// One sample as it grows: its text, its steps, and which part of the text each step wrote.
//
// The server's text is the truth, and the pieces always add up to it. What the tokens spell differs
// where a stop string cuts the end, healing or a dummy space cuts the start, or the tokenizer puts
// spaces between words.

const decoded = (steps, stream) => {
  if (steps.length === 1 && !steps[0].chosen.text.includes("\ufffd")) return steps[0].chosen.text;
  const bytes = Uint8Array.from(steps.flatMap((step) => step.chosen.bytes));
  return new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes, { stream });
};
const LONGEST_CHARACTER = 4; // in bytes, and so in tokens
const LONGEST_GAP = 8;

/** How many of these steps make whole characters, or 0 if more must come first. */
function wholeCount(steps, start) {
  const waiting = steps.slice(start, start + 4 * LONGEST_CHARACTER);
  for (let count = 1; count <= waiting.length; count++) {
    const group = waiting.slice(0, count);
    if (decoded(group, true) === decoded(group, false)) return count;
  }
  return waiting.length === 4 * LONGEST_CHARACTER ? LONGEST_CHARACTER : 0;
}

export class Answer {
  text = "";
  steps = [];
  /**
   * Each has its `text`, the `steps` from number `first` that wrote it, any `gap` of text before it
   * that no step wrote, and any start of the steps' spelling that was `dropped` from the text.
   */
  pieces = [];
  /** How many of the steps were given to the server as a prefill. */
  given = 0;
  /** Once it has ended: its `reason`, and what else the last chunk told. */
  ending = null;
  #placedSteps = 0;
  #placedText = 0;

  add(text, steps) {
    this.text += text;
    for (const step of steps) this.steps.push(step);
  }

  /** A new answer that is this one up to step `index`, and takes `contender` there. */
  branch(index, contender, isEnd) {
    const branch = new Answer();
    const place = this.pieces.findIndex(({ first, steps }) => index < first + steps.length);
    const { first, gap, dropped = "" } = this.pieces[place];
    const picked = { ...this.steps[index], chosen: contender, isPicked: true };
    branch.steps = [...this.steps.slice(0, index), picked];
    branch.given = branch.steps.length;
    branch.pieces = this.pieces.slice(0, place);
    branch.text = branch.pieces.map((piece) => piece.gap + piece.text).join("");
    branch.#placedSteps = first;
    branch.#placedText = branch.text.length;
    // If the token leaves a character unfinished, the server's text will begin with all of it.
    const spelled = decoded(branch.steps.slice(first), true);
    if (isEnd) branch.ending = { reason: "stop" };
    else branch.text += gap + (spelled.startsWith(dropped) ? spelled.slice(dropped.length) : spelled);
    return branch;
  }

  /** Makes pieces of all that has both its steps and its text. */
  place() {
    while (this.#placedSteps < this.steps.length) {
      const first = this.#placedSteps;
      const count = wholeCount(this.steps, first) || (this.ending ? this.steps.length - first : 0);
      const steps = this.steps.slice(first, first + count);
      const found = count && this.#find(decoded(steps, false));
      if (!found) return;
      this.#keep({ ...found, first, steps });
    }
    if (this.ending && this.#placedText < this.text.length) {
      this.#keep({ gap: "", text: this.text.slice(this.#placedText), first: this.#placedSteps, steps: [] });
    }
  }

  #keep(piece) {
    this.pieces.push(piece);
    this.#placedSteps += piece.steps.length;
    this.#placedText += piece.gap.length + piece.text.length;
  }

  /** What the text has next for tokens that spell this, or null if it is too early to say. */
  #find(spelled) {
    const ahead = this.text.slice(this.#placedText, this.#placedText + LONGEST_GAP + spelled.length);
    for (const gap of ["", " "]) {
      if (ahead.startsWith(gap + spelled)) return { gap, text: spelled };
      if ((gap + spelled).startsWith(ahead)) return this.ending && { gap, text: ahead.slice(gap.length) };
    }
    // At the start, a token that is missing is one that healing spelled again, and may well recur.
    const place = this.#placedText ? ahead.indexOf(spelled) : -1;
    if (place >= 0) return { gap: ahead.slice(0, place), text: spelled };
    for (let cut = 1; ; cut++) {
      const [dropped, text] = [spelled.slice(0, cut), spelled.slice(cut)];
      if (ahead.startsWith(text)) return { gap: "", dropped, text };
    }
  }
}
