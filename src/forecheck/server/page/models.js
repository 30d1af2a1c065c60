// The server's list of models, as last fetched.

import { listModels } from "./api.js";

/** Sends "change" with each new list. `contexts` maps each name to its context length, in the server's order. */
export const models = Object.assign(new EventTarget(), { contexts: new Map() });

export const contextOf = (name) => models.contexts.get(name) ?? null;

export async function refreshModels(signal) {
  const writers = (await listModels(signal)).filter((model) => !["embed", "rerank"].includes(model.task));
  models.contexts = new Map(writers.map((model) => [model.id, model.max_model_len]));
  models.dispatchEvent(new Event("change"));
}
