// Keeps the end of a growing text in view, until the reader scrolls back from it.

const NEAR_THE_END = 32; // pixels

export class Following {
  #list;
  #isOn = true;
  #lastTop = 0;
  // Not after each draw: a block's true height is known only once it has come into view.
  #observer = new ResizeObserver(() => this.#catchUp());

  constructor(list) {
    this.#list = list;
    list.addEventListener("scroll", () => {
      if (list.scrollHeight - list.scrollTop - list.clientHeight < NEAR_THE_END) this.#isOn = true;
      else if (list.scrollTop < this.#lastTop) this.#isOn = false;
      this.#lastTop = list.scrollTop;
    });
  }

  /** Goes to the end of the list, and follows its last child from now on. */
  restart() {
    this.#observer.disconnect();
    if (this.#list.lastChild) this.#observer.observe(this.#list.lastChild);
    this.#isOn = true;
    this.#catchUp();
  }

  #catchUp() {
    const list = this.#list;
    if (!this.#isOn || list.querySelector("[aria-expanded]")) return;
    list.scrollTop = list.scrollHeight;
    this.#lastTop = list.scrollTop;
  }
}
