// Who guessed each token of an answer: the marked text, and the counts.

import { element } from "./elements.js";

export class Guesses {
  #text;
  #shown = 0;

  constructor(parent) {
    this.#text = parent;
  }

  show(tokens) {
    for (const [text, origin, discarded] of tokens.slice(this.#shown)) {
      // Guesses from the reasoning would otherwise pile up in front of the answer.
      if (discarded && (text || this.#text.hasChildNodes())) this.#text.append(struck(discarded));
      if (text) this.#text.append(marked(text, origin));
    }
    this.#shown = tokens.length;
  }
}

export function countsByOrigin(tokens) {
  const counts = new Map();
  for (const [, origin] of tokens) counts.set(origin, (counts.get(origin) ?? 0) + 1);
  return [...counts].map(([origin, count]) => element("li", marked(origin, origin), ` ${count}`));
}

function marked(text, origin) {
  const span = element("span", text);
  span.dataset.origin = span.title = origin;
  return span;
}

function struck(text) {
  const guess = element("del", text.replaceAll("\n", "↵").trim() || "␣");
  return Object.assign(guess, { title: "discarded", ariaHidden: "true" });
}
