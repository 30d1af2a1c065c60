// Shows where each token of an answer came from, a drafter or the target, and the draft tokens that were rejected.

import { element } from "./elements.js";

export class TokenView {
  #text;
  #shown = 0;

  constructor(parent) {
    this.#text = parent;
  }

  show(tokens) {
    for (const [text, origin, discarded] of tokens.slice(this.#shown)) {
      // Rejected drafts from the reasoning would otherwise pile up in front of the answer.
      if (discarded && (text || this.#text.hasChildNodes())) this.#text.append(rejectedSpan(discarded));
      if (text) this.#text.append(tokenSpan(text, origin));
    }
    this.#shown = tokens.length;
  }
}

export function countsByOrigin(tokens) {
  const counts = new Map();
  for (const [, origin] of tokens) counts.set(origin, (counts.get(origin) ?? 0) + 1);
  return [...counts].map(([origin, count]) => element("li", tokenSpan(origin, origin), ` ${count}`));
}

function tokenSpan(text, origin) {
  const span = element("span", text);
  span.dataset.origin = span.title = origin;
  return span;
}

function rejectedSpan(text) {
  const guess = element("del", text.replaceAll("\n", "↵").trim() || "␣");
  return Object.assign(guess, { title: "discarded", ariaHidden: "true" });
}
