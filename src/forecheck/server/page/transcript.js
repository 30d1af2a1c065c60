// The open chat's turns. The view follows a growing answer until the reader scrolls up, and again from the end.

import { find, setChildren } from "./elements.js";
import { TurnView } from "./turn-view.js";

const main = find("main");

export class Transcript {
  #actions;
  #chat = null;
  #views = new Map();
  #frame = 0;
  #isFollowing = true;
  #lastTop = 0;

  constructor(actions) {
    this.#actions = { ...actions, step: (turn, direction) => this.#step(turn, direction) };
    main.addEventListener("scroll", () => {
      const isAtEnd = main.scrollHeight - main.clientHeight - main.scrollTop < 8;
      this.#isFollowing = isAtEnd || (this.#isFollowing && main.scrollTop >= this.#lastTop);
      this.#lastTop = main.scrollTop;
    });
    const observer = new ResizeObserver(() => this.#follow());
    observer.observe(main);
    observer.observe(find("#turns"));
    find("#view").addEventListener("change", () => this.show(this.#chat));
  }

  show(chat) {
    this.#chat?.removeEventListener("progress", this.#onProgress);
    this.#chat = chat;
    chat.addEventListener("progress", this.#onProgress);
    const isNew = !this.#views.has(chat.lastTurn);
    const viewOf = (turn) => this.#views.get(turn) ?? new TurnView(chat, turn, this.#actions);
    this.#views = new Map(chat.path.map((turn) => [turn, viewOf(turn)]));
    const articles = [...this.#views.values()].map((view) => view.article);
    setChildren(find("#turns"), articles);
    for (const view of this.#views.values()) view.update();
    if (isNew) {
      this.#isFollowing = true;
      this.#follow();
    }
  }

  /** Shows the previous or the next version of a turn, and keeps the reader's place and focus at its buttons. */
  #step(turn, direction) {
    const versions = this.#chat.versionsOf(turn);
    const other = versions[versions.indexOf(turn) + direction];
    if (!other) return;
    const top = main.scrollTop;
    this.#chat.select(other);
    this.#isFollowing = false;
    main.scrollTop = top;
    this.#views.get(other).focusStep(direction);
  }

  #follow() {
    if (this.#isFollowing && this.#views.size) main.scrollTop = main.scrollHeight;
    this.#lastTop = main.scrollTop;
  }

  /** Redraws the growing answer at most once a frame, and not at all in a hidden tab. */
  #onProgress = () => {
    this.#frame ||= requestAnimationFrame(() => {
      this.#frame = 0;
      for (const view of this.#views.values()) view.updateGenerating();
    });
  };
}
