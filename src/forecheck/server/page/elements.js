// Nothing on this page is ever parsed as markup: strings become text nodes.

export const find = (selector) => document.querySelector(selector);

export function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

export function button(label, onClick) {
  const made = Object.assign(element("button", label), { type: "button" });
  made.addEventListener("click", onClick);
  return made;
}

export function fromTemplate(name) {
  return find(`#${name}-template`).content.firstElementChild.cloneNode(true);
}

/** Leaves equal text alone, which keeps a selection, and keeps a screen reader from saying it again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Leaves in place the children that stay, which keeps their focus and their scrolling. */
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}

/** Resolves to the value of the button that closed the dialog, or to "" after Escape. */
export function showDialog(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    // Chromium sends "close" with the next frame, which a tab that the reader has left does not draw.
    dialog.onsubmit = (event) => {
      event.preventDefault();
      dialog.close(event.submitter?.value);
      resolve(dialog.returnValue);
    };
    dialog.onclose = () => dialog.open || resolve(dialog.returnValue);
  });
}
