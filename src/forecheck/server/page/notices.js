// Messages that stay above the composer until their cause ends or the reader dismisses them. A topic has one at most.

import { button, find, fromTemplate } from "./elements.js";

const notices = new Map();

/** Shows a notice. `actions` maps labels to functions. A dismissed notice stays away until withdrawn or changed. */
export function notify(topic, text, actions = {}) {
  if (notices.get(topic)?.text === text) return;
  withdraw(topic);
  const box = fromTemplate("notice");
  box.querySelector("p").textContent = text;
  box.querySelector("p").after(...Object.entries(actions).map(([label, act]) => button(label, act)));
  box.querySelector(".icon").addEventListener("click", () => box.remove());
  find("#notices").append(box);
  notices.set(topic, { text, box });
}

export function withdraw(topic) {
  notices.get(topic)?.box.remove();
  notices.delete(topic);
}

export function storageErrorText(error) {
  return `This browser's storage is ${error?.name === "QuotaExceededError" ? "full" : "blocked or broken"}`;
}
