// A question, its answer, and on request the same answer without speculation.

import { Answer } from "./answer.js";
import { element, fromTemplate } from "./elements.js";

export class Turn {
  article = fromTemplate("turn");
  compareButton = this.article.querySelector(".compare");
  answer = new Answer("Speculation on");
  #plain = null;
  #body;

  constructor(body) {
    this.#body = body;
    this.article.querySelector(".question").textContent = body.messages.at(-1).content;
  }

  /** What later turns see of this one: nothing if it failed, or was stopped before any text. */
  get messages() {
    const { text, ending, isWhole } = this.answer;
    const counts = isWhole || (ending === "cancelled" && text);
    return counts ? [this.#body.messages.at(-1), { role: "assistant", content: text }] : [];
  }

  async ask(signal) {
    await this.#run(this.answer, "auto", signal);
    this.compareButton.hidden = !this.answer.isWhole;
  }

  async compare(signal) {
    this.#plain?.card.remove();
    this.#plain = new Answer("Speculation off");
    this.compareButton.hidden = true;
    await this.#run(this.#plain, "off", signal);
    this.compareButton.hidden = this.#plain.isWhole;
    if (!this.#plain.isWhole) return;
    const line = this.article.querySelector(".verdict");
    line.append(...verdict(this.answer, this.#plain));
    line.scrollIntoView({ block: "nearest" });
  }

  #run(answer, speculation, signal) {
    this.article.querySelector(".answers").append(answer.card);
    answer.card.scrollIntoView();
    return answer.write({ ...this.#body, speculation }, signal);
  }
}

function verdict(speculative, plain) {
  const isSame = speculative.text === plain.text && speculative.reasoning === plain.reasoning;
  const sameness = isSame ? "Identical text" : "The texts differ";
  if (!speculative.speed || !plain.speed) return [`${sameness}. One token is too few to time.`];
  const ratio = element("strong", `${(speculative.speed / plain.speed).toFixed(2)}×`);
  const method = element("small", "The same seed, one run after the other. Prefill is left out.");
  return [`${sameness}. Speculation ran at `, ratio, " the speed. ", method];
}
