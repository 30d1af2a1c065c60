// What the server last said that it serves.

import { listModels } from "./api.js";

/** It sends "change" with each new list. `contexts` has the names in order. */
export const models = Object.assign(new EventTarget(), { contexts: new Map() });

export const contextOf = (name) => models.contexts.get(name) ?? null;

export async function refreshModels(signal) {
  models.contexts = new Map((await listModels(signal)).map((model) => [model.id, model.max_model_len]));
  models.dispatchEvent(new Event("change"));
}
