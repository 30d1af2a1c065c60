// One answer on the screen.

import { speedOf, textOf } from "./answer.js";
import { codeBlock, patchChildren } from "./blocks.js";
import { find, fromTemplate, setText } from "./elements.js";
import { facts, speedLabel, waitLabel } from "./figures.js";
import { Guesses, countsByOrigin } from "./guesses.js";
import { Prose } from "./prose.js";

// The tokens of one pass arrive together, so a shorter span would read far too fast.
const LEAST_TIMED_MS = 250;

export class AnswerView {
  card = fromTemplate("answer");
  #guesses = new Guesses(this.#part(".tokens"));
  #prose;
  #turn;
  #first = null;
  #isThinking = false;

  constructor(answer, turn) {
    this.answer = answer;
    this.#turn = turn;
  }

  update(isWriting) {
    const { answer } = this;
    const text = textOf(answer);
    // After an overflow the turn says why, and there is nothing else to show.
    this.card.hidden = answer.ending === "overflow" && !isWriting;
    this.card.ariaBusy = String(isWriting);
    setText(this.#part("h2"), this.#title());
    setText(this.#part(".speed"), speedLabel(isWriting ? this.#liveSpeed() : speedOf(answer)));
    setText(this.#part(".error"), answer.error ?? "");
    setText(this.#part(".facts"), isWriting ? waitLabel(answer) : facts(answer, this.#turn));
    patchChildren(this.#part(".origins"), countsByOrigin(answer.tokens));
    this.#showReasoning(text === "");
    this.#showText(text);
  }

  #title() {
    const model = this.answer.model ?? "Answer";
    if (!this.#turn.comparison) return model;
    return `Speculation ${this.answer === this.#turn.answer ? "on" : "off"} · ${model}`;
  }

  #showReasoning(isThinking) {
    const details = this.#part(".reasoning");
    details.hidden = !this.answer.reasoning;
    patchChildren(this.#part(".reasoning p"), [this.answer.reasoning]);
    // It folds away when the answer begins. At other times the reader decides.
    if (isThinking !== this.#isThinking) details.open = this.#isThinking = isThinking;
  }

  /** Only the view that is on show is kept up to date. */
  #showText(text) {
    const prose = this.#part(".prose");
    prose.hidden = find("[name=guesses]").checked;
    this.#part(".tokens").hidden = !prose.hidden;
    if (prose.hidden) this.#guesses.show(this.answer.tokens);
    else if (this.#turn.schema) patchChildren(prose, text ? [codeBlock(text, "json")] : []);
    else (this.#prose ??= new Prose(prose)).show(text);
  }

  #liveSpeed() {
    const now = { time: performance.now(), tokens: this.answer.tokens.length };
    if (!now.tokens) return null;
    this.#first ??= now;
    const milliseconds = now.time - this.#first.time;
    return milliseconds > LEAST_TIMED_MS ? (1000 * (now.tokens - this.#first.tokens)) / milliseconds : null;
  }

  #part(selector) {
    return this.card.querySelector(selector);
  }
}
