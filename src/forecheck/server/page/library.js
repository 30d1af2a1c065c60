// All the chats, kept in step with storage and with other tabs. No tab overwrites what it has not seen.

import { Chat, newId } from "./chat.js";
import * as database from "./database.js";
import { flawOfChat, upgraded } from "./format.js";
import { draftsOf, readNote, writeNote } from "./notes.js";
import { notify, storageTrouble, withdraw } from "./notices.js";
import { includes, readRescue, removeRescue, rescuedIds, watchRescues, writeRescue } from "./rescue.js";

const CHECKPOINT_MS = 1000;

/** It sends "change" when any of the three collections, or a chat, has changed. */
export const library = Object.assign(new EventTarget(), {
  chats: new Map(),
  /** The `flaw` and `record` of each id that cannot be read. Only the reader may delete these. */
  unreadable: new Map(),
  /** The chats that storage has refused. */
  refused: new Set(),
});

const { chats, unreadable, refused } = library;
const otherTabs = database.openChannel((id) => inTurn(() => reread(id)));
/** The latest change to each chat that storage does not have yet. */
const unsaved = new Map();
/** For each chat whose rescue note must go once the chat is saved, the id in that note's name. */
const rescued = new Map();
let queue = Promise.resolve();

export const hasUnsavedChat = () => unsaved.size > 0 || [...chats.values()].some((chat) => chat.isBusy);

export function loadChats() {
  inTurn(async () => {
    for (const [id, record] of await database.readAll()) adopt(id, record);
  });
  for (const id of rescuedIds()) inTurn(() => recover(id));
  return queue;
}

/** It joins the library with its first message. */
export function newChat() {
  const chat = new Chat();
  let checkpoint = null;
  chat.addEventListener("change", (event) => {
    if (chat.isDiscarded) return;
    chats.set(chat.id, chat);
    unsaved.set(chat, event);
    announce();
    inTurn(saveAll);
  });
  chat.addEventListener("progress", (event) => {
    if (chat.isDiscarded) return;
    unsaved.set(chat, event);
    // A timer, so that the last tokens before a pause in the stream are saved too.
    checkpoint ??= setTimeout(() => {
      checkpoint = null;
      inTurn(saveAll);
    }, CHECKPOINT_MS);
  });
  chat.addEventListener("select", () => {
    announce();
    inTurn(() => saveSelection(chat));
  });
  return chat;
}

export function deleteChat(id) {
  return inTurn(async () => {
    const isStored = chats.get(id)?.revision !== 0;
    // One that never reached storage can be deleted even where storage is blocked.
    await database.remove(id).catch((error) => isStored && Promise.reject(error));
    forget(id);
    for (const name of draftsOf(id)) writeNote(name, "");
    removeRescue(id);
    otherTabs?.postMessage(id);
    await saveAll(); // There may be room now.
  });
}

/** One piece of work at a time, so that a tab never races itself. */
function inTurn(work) {
  return (queue = queue.then(work).catch(report).finally(announce));
}

function report(error) {
  const advice = error?.name === "QuotaExceededError" ? "Delete old chats to make room, or download" : "Download";
  notify("chats", `${storageTrouble(error)}, so chats are not being saved. ${advice} any that you want to keep.`);
}

function announce() {
  library.dispatchEvent(new Event("change"));
}

async function saveAll() {
  for (const [chat, change] of [...unsaved]) {
    try {
      while (!(await save(chat))) await branch(chat);
      refused.delete(chat);
      if (unsaved.get(chat) === change) markSaved(chat);
      if (change.type === "change") otherTabs?.postMessage(chat.id);
    } catch (error) {
      refused.add(chat);
      report(error);
    }
  }
  if (!refused.size) withdraw("chats");
}

function markSaved(chat) {
  unsaved.delete(chat);
  if (rescued.has(chat)) removeRescue(rescued.get(chat));
  rescued.delete(chat);
}

/** Resolves to false, and writes nothing, if storage holds something that this tab's chat lacks. */
async function save(chat) {
  const saved = await database.update(chat.id, (stored) => {
    const mayReplace = stored === undefined || isAsSeen(stored, chat) || holdsAllOf(chat.record, stored);
    return mayReplace ? { ...chat.record, revision: Math.max(chat.revision, stored?.revision ?? 0) + 1 } : null;
  });
  if (saved) chat.revision = saved.revision;
  return saved !== null;
}

/** The revision stays the same, so that reading old versions here never conflicts with an answer in another tab. */
function saveSelection(chat) {
  if (unsaved.has(chat)) return saveAll();
  return database.update(chat.id, (stored) => (isAsSeen(stored, chat) ? { ...stored, shown: chat.shown } : null));
}

const isAsSeen = (stored, chat) => !flawOfChat(stored) && stored.revision === chat.revision;
const holdsAllOf = (record, stored) => !flawOfChat(stored) && includes(record, upgraded(stored));

/** Takes over what a closing page could not save. */
async function recover(id) {
  const stored = await database.read(id).catch(() => undefined);
  const record = readRescue(id);
  const chat = chats.get(id) ?? newChat();
  if (!record || hasOwnChanges(chat)) return;
  if (!flawOfChat(stored) && includes(upgraded(stored), record)) {
    removeRescue(id);
    return adopt(id, stored);
  }
  // No stored record has revision 0, so saving compares the contents. The closing page's last write may have landed.
  chat.restore(id, { ...record, revision: 0 });
  rescued.set(chat, id);
  chat.dispatchEvent(new Event("change"));
  await saveAll();
}

function rescueAll() {
  for (const chat of unsaved.keys()) {
    writeRescue(chat.id, chat.record);
    rescued.set(chat, chat.id); // Back can bring this page to life again.
  }
}

const hasOwnChanges = (chat) => chat.isBusy || unsaved.has(chat);

/** Another tab got there first, so this tab's version becomes a chat of its own. */
async function branch(chat) {
  const { id, title } = chat;
  chats.delete(id);
  Object.assign(chat, { id: newId(), revision: 0, title: `${title} (copy)` });
  chats.set(chat.id, chat);
  for (const name of draftsOf(id)) writeNote(name.replace(`:${id}`, `:${chat.id}`), readNote(name));
  notify(chat.id, `Another tab changed this chat too. Both versions are kept: this tab's is “${chat.title}”.`);
  announce();
  await reread(id);
}

async function reread(id) {
  const record = await database.read(id);
  const chat = chats.get(id);
  if (chat && hasOwnChanges(chat)) return; // Its next save settles the matter.
  if (record === undefined) forget(id);
  else adopt(id, record);
}

function adopt(id, record) {
  const flaw = flawOfChat(record);
  if (flaw) {
    forget(id);
    unreadable.set(id, { flaw, record });
  } else {
    unreadable.delete(id);
    if (!chats.has(id)) chats.set(id, newChat());
    chats.get(id).restore(id, upgraded(record));
  }
}

function forget(id) {
  const chat = chats.get(id);
  chat?.discard();
  unsaved.delete(chat);
  refused.delete(chat);
  rescued.delete(chat);
  chats.delete(id);
  unreadable.delete(id);
}

watchRescues((id) => inTurn(() => recover(id)));
addEventListener("pagehide", rescueAll);
// A phone may end a hidden page with no further event.
document.addEventListener("visibilitychange", () => unsaved.size && inTurn(saveAll));
