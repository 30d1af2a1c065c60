// Shows a growing text as Markdown. The server parses it, on cores that the model needs, so only the end of the text
// is sent, and seldom. What has not been parsed is shown as it is.

import { parseMarkdown } from "./api.js";
import { build, patchChildren } from "./blocks.js";
import { element } from "./elements.js";

const MOST_CHARACTERS = 65_536; // the route's limit
// More text can change the last block, and can join it to the one before, as when "2" becomes an item of a list.
const OPEN_BLOCKS = 2;
const LEAST_REST_MS = 150;
const MOST_REST_MS = 2000;
const REST_PER_WORK = 4;
const PATIENCE_MS = 1000;

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
let awaitingParser = null;

/** Resolves when the route answers again. All the answers that wait for it share one small request at a time. */
function parserIsBack() {
  return (awaitingParser ??= (async () => {
    do await sleep(MOST_REST_MS);
    while (!(await parseMarkdown("").catch(() => null)));
    awaitingParser = null;
  })());
}

export class Prose {
  #blocks = element("div");
  #plain = Object.assign(element("p"), { className: "plain", dir: "auto" });
  #text = "";
  /** The blocks that can no longer change, and the characters that they take. */
  #settled = { blocks: 0, length: 0 };
  #parsedLength = 0;
  #isBehind = true;
  #isWorking = false;

  constructor(parent) {
    parent.append(this.#blocks, this.#plain);
  }

  /** Each text must begin with the one before. */
  show(text) {
    // The parser counts lines in this way.
    const normal = text.replace(/\r\n?/g, "\n");
    if (normal === this.#text) return;
    this.#text = normal;
    this.#showPlain(this.#isBehind);
    if (!this.#isWorking) this.#work();
  }

  async #work() {
    this.#isWorking = true;
    for (let tried = null; tried !== this.#unsettled && this.#blocks.isConnected; ) {
      tried = this.#unsettled;
      const began = performance.now();
      const impatience = setTimeout(() => this.#showPlain(true), PATIENCE_MS);
      const { blocks, error } = await parseMarkdown(tried).then((blocks) => ({ blocks }), (error) => ({ error }));
      clearTimeout(impatience);
      if (blocks) tried = this.#showBlocks(blocks, tried);
      this.#showPlain(!blocks || this.#text.length - this.#settled.length > MOST_CHARACTERS);
      // Status 400 means that the text is beyond the parser's limits, so sending it again would not help.
      if (error && error.status !== 400) {
        tried = null;
        await parserIsBack();
      } else {
        const rest = blocks ? Math.max(LEAST_REST_MS, REST_PER_WORK * (performance.now() - began)) : Infinity;
        await sleep(Math.min(rest, MOST_REST_MS));
      }
    }
    this.#isWorking = false;
  }

  get #unsettled() {
    return this.#text.slice(this.#settled.length, this.#settled.length + MOST_CHARACTERS);
  }

  /** Returns the part of `source` that is still unsettled. */
  #showBlocks(blocks, source) {
    patchChildren(this.#blocks, blocks.map(build), this.#settled.blocks);
    this.#parsedLength = this.#settled.length + source.length;
    const count = blocks.length - OPEN_BLOCKS;
    if (count <= 0) return source;
    const open = source.split("\n").slice(blocks[count].line).join("\n");
    this.#settled = { blocks: this.#settled.blocks + count, length: this.#parsedLength - open.length };
    return open;
  }

  /** While the parser keeps up, new text waits for it, and so never flashes its markup. */
  #showPlain(isBehind) {
    this.#isBehind = isBehind;
    this.#plain.textContent = isBehind ? this.#text.slice(this.#parsedLength) : "";
  }
}
