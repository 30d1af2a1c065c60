// Shows a growing text as Markdown. The server parses it, on cores that the model needs, so only the end of the text
// is sent, and seldom. What has not been parsed is shown as it is.

import { parseMarkdown } from "./api.js";
import { buildNode, patchChildren } from "./markdown-nodes.js";
import { element } from "./elements.js";

const MAX_CHARACTERS = 65_536; // the limit of the /markdown route
// More text can change the last block, and can join it to the one before, as when "2" becomes an item of a list.
const OPEN_BLOCKS = 2;
const MIN_PAUSE_MS = 150;
const MAX_PAUSE_MS = 2000;
const PAUSE_PER_PARSE_TIME = 4;
const SHOW_PLAIN_AFTER_MS = 1000;

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
let awaitingParser = null;

/** Resolves when the route answers again. All the answers that wait for it share one small request at a time. */
function parserIsBack() {
  return (awaitingParser ??= (async () => {
    do await sleep(MAX_PAUSE_MS);
    while (!(await parseMarkdown("").catch(() => null)));
    awaitingParser = null;
  })());
}

export class MarkdownView {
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

  /** Shows the text, which must begin with the text of the previous call. */
  show(text) {
    // The parser counts lines after normalising line breaks in this way.
    const normal = text.replace(/\r\n?/g, "\n");
    if (normal === this.#text) return;
    this.#text = normal;
    this.#showPlain(this.#isBehind);
    if (!this.#isWorking) this.#parseLoop();
  }

  async #parseLoop() {
    this.#isWorking = true;
    for (let tried = null; tried !== this.#unsettled && this.#blocks.isConnected; ) {
      tried = this.#unsettled;
      const began = performance.now();
      const plainTextTimer = setTimeout(() => this.#showPlain(true), SHOW_PLAIN_AFTER_MS);
      const { blocks, error } = await parseMarkdown(tried).then((blocks) => ({ blocks }), (error) => ({ error }));
      clearTimeout(plainTextTimer);
      if (blocks) tried = this.#showBlocks(blocks, tried);
      this.#showPlain(!blocks || this.#text.length - this.#settled.length > MAX_CHARACTERS);
      // Status 400 means that the text is beyond the parser's limits, so sending it again would not help.
      if (error && error.status !== 400) {
        tried = null;
        await parserIsBack();
      } else {
        const pause = blocks ? Math.max(MIN_PAUSE_MS, PAUSE_PER_PARSE_TIME * (performance.now() - began)) : Infinity;
        await sleep(Math.min(pause, MAX_PAUSE_MS));
      }
    }
    this.#isWorking = false;
  }

  get #unsettled() {
    return this.#text.slice(this.#settled.length, this.#settled.length + MAX_CHARACTERS);
  }

  /** Shows the parsed blocks, and returns the part of `source` whose blocks can still change. */
  #showBlocks(blocks, source) {
    patchChildren(this.#blocks, blocks.map(buildNode), this.#settled.blocks);
    this.#parsedLength = this.#settled.length + source.length;
    const count = blocks.length - OPEN_BLOCKS;
    if (count <= 0) return source;
    const open = source.split("\n").slice(blocks[count].line).join("\n");
    this.#settled = { blocks: this.#settled.blocks + count, length: this.#parsedLength - open.length };
    return open;
  }

  /** Shows the unparsed text only if the parser is behind. Otherwise it waits, and never flashes its markup. */
  #showPlain(isBehind) {
    this.#isBehind = isBehind;
    this.#plain.textContent = isBehind ? this.#text.slice(this.#parsedLength) : "";
  }
}
