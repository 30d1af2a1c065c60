// A conversation, and what can be done to it. It writes one answer at a time, whether or not it is on the screen.

import { isWhole, newAnswer, textOf, writeAnswer } from "./answer.js";
import { VERSION } from "./format.js";

const TITLE_LENGTH = 80;

export function newId() {
  // randomUUID is missing from a page that came over plain HTTP.
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

/** It sends "change" when an answer begins or ends, and "progress" in between. A `setup` is a model and settings. */
export class Chat extends EventTarget {
  id = newId();
  revision = 0;
  title = "";
  updated = 0;
  turns = [];
  /** The answer under way. */
  writing = null;
  isDiscarded = false;
  #controller = null;

  get isBusy() {
    return this.writing !== null;
  }

  get record() {
    const { revision, title, updated, turns } = this;
    return { version: VERSION, revision, title, updated, turns };
  }

  get markdown() {
    const turns = this.turns.map(({ question, answer }) => {
      return `## You\n\n${question}\n\n## ${answer.model ?? "Model"}\n\n${textOf(answer)}\n`;
    });
    return turns.join("\n");
  }

  restore(id, { revision, title, updated, turns }) {
    // A turn that has not changed stays the same object, and so keeps its place on the screen.
    const keep = (old, turn) => (old && JSON.stringify(old) === JSON.stringify(turn) ? old : turn);
    this.turns = turns.map((turn, index) => keep(this.turns[index], turn));
    Object.assign(this, { id, revision, title, updated });
  }

  /** The earlier turns that the model is given with this one. */
  historyOf(turn) {
    return this.turns.slice(turn.start, this.turns.indexOf(turn)).filter(isAnswered);
  }

  ask(question, setup) {
    const last = this.turns.at(-1);
    const isRepeat = last?.question === question && !isAnswered(last);
    return this.#put(this.turns.length - (isRepeat ? 1 : 0), question, setup);
  }

  replaceLast(question, setup) {
    return this.#put(this.turns.length - 1, question, setup);
  }

  /** Asks the last question again without the older half of its history, and so on until it fits. */
  async makeRoom(setup) {
    do {
      const turn = this.turns.at(-1);
      const history = this.historyOf(turn);
      if (this.isBusy || !history.length) return;
      const start = this.turns.indexOf(history[Math.ceil(history.length / 2)] ?? turn);
      await this.#put(this.turns.length - 1, turn.question, setup, start);
    } while (this.turns.at(-1).answer.ending === "overflow");
  }

  async compare(turn) {
    if (this.isBusy) return;
    turn.comparison = newAnswer(turn.answer.model);
    await this.#write(turn, turn.comparison, "off");
  }

  stop() {
    this.#controller?.abort();
  }

  discard() {
    this.isDiscarded = true;
    this.stop();
  }

  async #put(index, question, { model, system, options }, start = this.#startFor(model)) {
    if (this.isBusy) return;
    const turn = { question, system, options, start, answer: newAnswer(model), comparison: null };
    this.turns[index] = turn;
    if (index === 0) this.title = [...question.trim().replace(/\s+/g, " ")].slice(0, TITLE_LENGTH).join("");
    this.updated = Date.now();
    await this.#write(turn, turn.answer);
  }

  /** Turns that were left out stay out, unless another model may have room for them. */
  #startFor(model) {
    const last = this.turns.findLast(isAnswered);
    return last?.answer.model === model ? last.start : 0;
  }

  async #write(turn, answer, speculation) {
    const messages = [
      ...(turn.system ? [{ role: "system", content: turn.system }] : []),
      ...this.historyOf(turn).flatMap(({ question, answer }) => [
        { role: "user", content: question },
        { role: "assistant", content: textOf(answer) },
      ]),
      { role: "user", content: turn.question },
    ];
    const body = { ...turn.options, messages, speculation };
    this.#controller = new AbortController();
    this.#setWriting(answer);
    await writeAnswer(answer, body, this.#controller.signal, () => this.dispatchEvent(new Event("progress")));
    this.#setWriting(null);
  }

  #setWriting(answer) {
    this.writing = answer;
    this.dispatchEvent(new Event("change"));
  }
}

/** Later turns do not see one that failed, or that was stopped before any text. */
function isAnswered({ answer }) {
  return isWhole(answer) || (answer.ending !== "failed" && textOf(answer) !== "");
}
