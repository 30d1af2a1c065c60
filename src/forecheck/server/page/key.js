// The API key, which is asked for when the server wants one and lasts as long as the tab.

const ITEM = "forecheck-key";
const dialog = document.querySelector("#key");

export function keyHeaders() {
  const key = sessionStorage.getItem(ITEM);
  return key ? { Authorization: `Bearer ${key}` } : {};
}

/** Resolves to whether the user gave one. */
export async function askForKey() {
  const field = dialog.querySelector("input");
  dialog.querySelector(".error").textContent = sessionStorage.getItem(ITEM) ? "The server refused that key." : "";
  field.value = dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (dialog.returnValue !== "use") return false;
  sessionStorage.setItem(ITEM, field.value.trim());
  return true;
}
