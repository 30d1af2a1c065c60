// The choice of model. The list is fetched again whenever the server may have restarted unseen.

import { find, setText } from "./elements.js";
import { allowKeyDialog } from "./api-key.js";
import { models, refreshModels } from "./models.js";
import { readNote, writeNote } from "./notes.js";
import { notify, withdraw } from "./notices.js";

const select = find("#model");
let wanted = readNote("setting:model");
let refreshing = null;
let retryFailure = null;

/** "Try again" calls `retry`, which asks a failed question again and returns whether there was one. */
export function connectPicker(retry) {
  retryFailure = retry;
}

/** The selected model's name, or null until the server has listed its models. */
export const chosenModel = () => select.value || null;

/** Chooses this model whenever the server has it. */
export function preferModel(name) {
  wanted = name;
  if (models.contexts.has(name)) select.value = name;
  showChoice();
}

export async function refreshPicker() {
  // Requests that hang must not pile up: a browser gives a server only a few connections.
  refreshing?.abort();
  const { signal } = (refreshing = new AbortController());
  try {
    await refreshModels(signal);
  } catch (error) {
    if (!signal.aborted) notify("server", error.message, { "Try again": tryAgain });
  }
}

/** A select cuts a long name short, so the name is shown in an element beneath it, where it can wrap. */
function showChoice() {
  setText(find("#picker span"), select.selectedOptions[0]?.text ?? "No models");
}

/** A name's owner is left out unless two models differ only in that. */
function labelOf(name, names) {
  const last = (each) => each.split("/").at(-1);
  return (names.filter((other) => last(other) === last(name)).length === 1 && last(name)) || name;
}

function tryAgain() {
  withdraw("server");
  allowKeyDialog();
  if (!retryFailure()) refreshPicker();
}

models.addEventListener("change", () => {
  withdraw("server");
  const names = [...models.contexts.keys()];
  // Touching the options would close a list that is open.
  if (JSON.stringify(names) === JSON.stringify([...select.options].map((option) => option.value))) return;
  const before = chosenModel();
  select.replaceChildren(...names.map((name) => new Option(labelOf(name, names), name)));
  select.value = [wanted, before].find((name) => names.includes(name)) ?? names[0];
  showChoice();
  if (before && !names.includes(before)) {
    const outcome = names.length ? `New messages go to ${select.value}.` : "It has no other model.";
    notify("model", `The server no longer has ${before}. ${outcome}`);
  }
});
select.addEventListener("change", () => {
  writeNote("setting:model", (wanted = select.value));
  withdraw("model");
  showChoice();
});
select.addEventListener("focus", refreshPicker);
addEventListener("focus", refreshPicker);
showChoice();
