// A question, its answer, on request the same answer without speculation, and the buttons for what may come next.

import { AnswerView } from "./answer-view.js";
import { isWhole, textOf } from "./answer.js";
import { patchChildren } from "./blocks.js";
import { fromTemplate, setChildren, setText } from "./elements.js";
import { copyButton } from "./export.js";
import { fullContext, verdict } from "./figures.js";

export class TurnView {
  article = fromTemplate("turn");
  #answers = [];
  #chat;
  #turn;
  #copy;

  /** `actions` has a function for each `data-action` in the template, which is given the turn. */
  constructor(chat, turn, actions) {
    this.#chat = chat;
    this.#turn = turn;
    this.#copy = copyButton(() => textOf(turn.answer));
    this.#part(".question").textContent = turn.question;
    this.#part(".actions").prepend(this.#copy);
    for (const button of this.article.querySelectorAll("[data-action]")) {
      // The second click of a double one lands on whatever has moved under it.
      button.addEventListener("click", ({ detail }) => detail < 2 && actions[button.dataset.action](turn));
    }
  }

  update() {
    const { answer, comparison } = this.#turn;
    const viewOf = (each) => this.#answers.find((view) => view.answer === each) ?? new AnswerView(each, this.#turn);
    this.#answers = [answer, comparison].filter(Boolean).map(viewOf);
    const cards = this.#answers.map((view) => view.card);
    setChildren(this.#part(".answers"), cards);
    for (const view of this.#answers) view.update(view.answer === this.#chat.writing);
    patchChildren(this.#part(".verdict"), verdict(answer, comparison));
    this.#showActions();
  }

  /** The least that shows a new token. */
  updateWriting() {
    this.#answers.find((view) => view.answer === this.#chat.writing)?.update(true);
  }

  #showActions() {
    const { answer, comparison } = this.#turn;
    const isLast = this.#turn === this.#chat.turns.at(-1);
    const hasHistory = this.#chat.historyOf(this.#turn).length > 0;
    const trouble = fullContext(answer, hasHistory);
    setText(this.#part(".full p"), trouble);
    this.#part(".full").hidden = !trouble;
    this.#part(".actions").hidden = answer === this.#chat.writing;
    this.#copy.hidden = !textOf(answer);
    const offered = {
      retry: isLast,
      edit: isLast,
      compare: isWhole(answer) && !(comparison && isWhole(comparison)),
      makeRoom: isLast && hasHistory,
      moveOn: isLast && hasHistory,
    };
    for (const button of this.article.querySelectorAll("[data-action]")) {
      button.hidden = !offered[button.dataset.action];
      button.disabled = this.#chat.isBusy;
    }
  }

  #part(selector) {
    return this.article.querySelector(selector);
  }
}
