// Small texts that outlast the page: each setting, and each unsent message. They are in localStorage, where a write is
// done at once, so that the last keystroke survives a reload.

import { download } from "./export.js";
import { VERSION, flawOfNote } from "./format.js";
import { notify, storageTrouble, withdraw } from "./notices.js";

const PREFIX = "forecheck:";
const unsaved = new Map();

export const draftOf = (chatId) => `draft:${chatId}`;

export const hasUnsavedMessage = () => [...unsaved].some(([name, text]) => name.startsWith("draft:") && text);

export function readNote(name) {
  try {
    return unsaved.get(name) ?? stored(name) ?? "";
  } catch {
    return ""; // Blocked storage is reported when there is something to lose.
  }
}

export function writeNote(name, text) {
  unsaved.set(name, text);
  flush();
}

/** Calls back with the name of a note that another tab has changed. */
export function watchNotes(callback) {
  addEventListener("storage", ({ key }) => key?.startsWith(PREFIX) && callback(key.slice(PREFIX.length)));
}

function flush() {
  let failure = null;
  for (const [name, text] of unsaved) {
    try {
      if (stored(name) === null) continue;
      if (text) localStorage.setItem(PREFIX + name, JSON.stringify({ version: VERSION, text }));
      else localStorage.removeItem(PREFIX + name);
      unsaved.delete(name);
    } catch (error) {
      failure = error;
    }
  }
  if (failure) notify("notes", `${storageTrouble(failure)}, so settings and unsent messages are not being saved.`);
  else withdraw("notes");
}

/** Gives null for a note that cannot be read, which only the reader may discard. */
function stored(name) {
  const raw = localStorage.getItem(PREFIX + name);
  if (raw === null) return "";
  const record = parse(raw);
  const flaw = flawOfNote(record);
  if (!flaw) return record.text;
  const what = name.startsWith("draft:") ? "unsent message" : `setting “${name.replace("setting:", "")}”`;
  notify(name, `The saved ${what} is ${flaw}. It is kept as it is, and nothing is saved in its place.`, {
    Download: () => download("forecheck-note.txt", raw),
    Discard: () => {
      localStorage.removeItem(PREFIX + name);
      withdraw(name);
      flush();
    },
  });
  return null;
}

function parse(raw) {
  try {
    return JSON.parse(raw);
  } catch {
    return null;
  }
}
