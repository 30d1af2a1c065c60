// One answer as it streams: its tokens by origin, the discarded guesses, and its speed.

import { streamChat } from "./api.js";
import { element, fromTemplate } from "./elements.js";

export class Answer {
  card = fromTemplate("answer");
  text = "";
  reasoning = "";
  /** "stop" or "length" for a whole answer, and otherwise "cancelled" or "failed". */
  ending = null;
  #timings = null;
  #counts = new Map();
  #start = null;

  constructor(title) {
    this.#part("h2").textContent = title;
  }

  get isWhole() {
    return this.ending === "stop" || this.ending === "length";
  }

  /** Tokens per second by the server's clock. It leaves out the prefill, and the first token with it. */
  get speed() {
    return this.#timings?.predicted_per_second;
  }

  async write(body, signal) {
    this.card.ariaBusy = "true";
    try {
      for await (const chunk of streamChat(body, signal)) this.#show(chunk);
    } catch (error) {
      this.ending = signal.aborted ? "cancelled" : "failed";
      if (!signal.aborted) this.#part(".error").textContent = error.message;
    }
    this.card.ariaBusy = "false";
    if (this.#timings) this.#showSpeed(this.speed);
    this.#part(".facts").textContent = this.#facts(body.seed).join(" · ");
  }

  #show({ choices: [choice], timings }) {
    this.#timings = timings ?? this.#timings;
    if (!choice) return;
    this.ending = choice.finish_reason ?? this.ending;
    if (choice.delta.reasoning_content) {
      this.reasoning += choice.delta.reasoning_content;
      this.#part(".reasoning").hidden = false;
      this.#part(".reasoning p").append(choice.delta.reasoning_content);
    }
    for (const token of choice.speculation ?? []) this.#showToken(token);
    if (choice.speculation?.length) this.#showProgress();
  }

  #showToken({ text, origin, discarded }) {
    this.#counts.set(origin, (this.#counts.get(origin) ?? 0) + 1);
    this.text += text;
    // Guesses from the reasoning would otherwise pile up in front of the answer.
    if (discarded && this.text) {
      const guess = element("del", discarded.replaceAll("\n", "↵").trim() || "␣");
      guess.title = "discarded";
      guess.ariaHidden = "true";
      this.#part(".text").append(guess);
    }
    if (text) this.#part(".text").append(marked(text, origin));
  }

  #showProgress() {
    const counts = [...this.#counts];
    const items = counts.map(([origin, count]) => element("li", marked(origin, origin), ` ${count}`));
    this.#part(".origins").replaceChildren(...items);

    const now = { time: performance.now(), tokens: counts.reduce((sum, [, count]) => sum + count, 0) };
    this.#start ??= now;
    const milliseconds = now.time - this.#start.time;
    // The tokens of one pass arrive together, so a shorter span would read far too fast.
    if (milliseconds > 250) this.#showSpeed((1000 * (now.tokens - this.#start.tokens)) / milliseconds);
  }

  #showSpeed(speed) {
    this.#part(".speed").textContent = speed ? `${speed.toFixed(1)} tokens/s` : "";
  }

  #facts(seed) {
    if (!this.isWhole) return this.ending === "cancelled" ? ["Stopped"] : [];
    const { predicted_n, prompt_ms, cache_n, draft_n, draft_n_accepted } = this.#timings;
    return [
      `${predicted_n} ${predicted_n === 1 ? "token" : "tokens"}`,
      this.ending === "length" && "cut off at the limit",
      draft_n && `${draft_n_accepted} of ${draft_n} guesses kept`,
      `prefill ${(prompt_ms / 1000).toFixed(2)} s${cache_n ? ` (${cache_n} cached)` : ""}`,
      `seed ${seed}`,
    ].filter(Boolean);
  }

  #part(selector) {
    return this.card.querySelector(selector);
  }
}

function marked(text, origin) {
  const span = element("span", text);
  span.dataset.origin = span.title = origin;
  return span;
}
