// The API key, which is asked for when the server wants one and lasts as long as the tab.

import { find, showDialog } from "./elements.js";

const STORAGE_KEY = "forecheck-key";
let key = withSessionStorage((storage) => storage.getItem(STORAGE_KEY));
let asking = null;
let isDeclined = false;

export const currentKey = () => key;

/** Resolves to whether there is now another key than the `refused` one. Requests that fail together share a dialog. */
export async function replaceKey(refused) {
  if (key !== refused) return true;
  return !isDeclined && (asking ??= ask().finally(() => (asking = null)));
}

/** Lets a 401 open the dialog again. After Cancel only the reader's requests do, and not the page's own. */
export function allowKeyDialog() {
  isDeclined = false;
}

async function ask() {
  const field = find("#key input");
  find("#key .error").textContent = key ? "The server refused that key." : "";
  field.value = "";
  isDeclined = (await showDialog(find("#key"))) !== "use";
  if (isDeclined) return false;
  key = field.value.trim();
  withSessionStorage((storage) => storage.setItem(STORAGE_KEY, key));
  return true;
}

/** Calls `use` with sessionStorage. Where that is blocked or full, the key lasts only until a reload. */
function withSessionStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}
