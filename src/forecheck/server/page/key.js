// The API key, which is asked for when the server wants one and lasts as long as the tab.

import { find, showDialog } from "./elements.js";

const ITEM = "forecheck-key";
let key = inSession((storage) => storage.getItem(ITEM));
let asking = null;
let isDeclined = false;

export const currentKey = () => key;

/** Resolves to whether there is now another key than the `refused` one. Requests that fail together share a dialog. */
export async function replaceKey(refused) {
  if (key !== refused) return true;
  return !isDeclined && (asking ??= ask().finally(() => (asking = null)));
}

/** After Cancel, the requests that the page makes by itself do not bring the dialog back. Those of the reader do. */
export function allowAsking() {
  isDeclined = false;
}

async function ask() {
  const field = find("#key input");
  find("#key .error").textContent = key ? "The server refused that key." : "";
  field.value = "";
  isDeclined = (await showDialog(find("#key"))) !== "use";
  if (isDeclined) return false;
  key = field.value.trim();
  inSession((storage) => storage.setItem(ITEM, key));
  return true;
}

/** Where storage is blocked or full, the key lasts until a reload. */
function inSession(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}
