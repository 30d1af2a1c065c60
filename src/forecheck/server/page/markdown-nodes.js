// Builds DOM nodes from the server's Markdown tree, and patches them into the page.

import { element, fromTemplate } from "./elements.js";
import { copyButton } from "./export.js";

export function buildNode(node) {
  if (typeof node === "string") return node;
  const { tag, children, href, start, align, language } = node;
  if (tag === "pre") return codeBlock(children[0], language);
  // The page's own headings take the first two levels.
  const dom = element(tag.replace(/^h(\d)$/, (_, level) => `h${Math.min(Number(level) + 2, 6)}`));
  dom.append(...children.map(buildNode));
  if (href) Object.assign(dom, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
  if (start !== undefined) dom.start = start;
  if (align) dom.dataset.align = align;
  if (node.line !== undefined) dom.dir = "auto";
  return tag === "table" ? Object.assign(element("div", dom), { className: "table" }) : dom;
}

export function codeBlock(text, language) {
  const block = fromTemplate("code");
  const code = block.querySelector("code");
  code.append(text);
  block.querySelector("span").append(language);
  block.querySelector("figcaption").append(copyButton(() => code.textContent));
  return block;
}

/** Makes `old` look like `fresh`, in place where it can, so that a selection or a click survives a growing block. */
function patch(old, fresh) {
  if (old instanceof Text && fresh instanceof Text) {
    if (fresh.data.startsWith(old.data)) old.appendData(fresh.data.slice(old.length));
    else old.data = fresh.data;
  } else if (!old.cloneNode().isEqualNode(fresh.cloneNode())) {
    old.replaceWith(fresh);
  } else if (!(old instanceof HTMLButtonElement)) {
    patchChildren(old, [...fresh.childNodes]);
  }
}

/** Makes the parent's children look like `fresh`, apart from the first `kept`, which are left alone. */
export function patchChildren(parent, fresh, kept = 0) {
  const old = [...parent.childNodes].slice(kept);
  const nodes = fresh.map((node) => (typeof node === "string" ? new Text(node) : node));
  nodes.forEach((node, index) => (old[index] ? patch(old[index], node) : parent.append(node)));
  for (const node of old.slice(fresh.length)) node.remove();
}
