// All the chats, kept in step with storage and with other tabs. No tab overwrites what it has not seen.

import { Chat, newId } from "./chat.js";
import * as database from "./database.js";
import { flawOfChat } from "./format.js";
import { draftOf, readNote, writeNote } from "./notes.js";
import { notify, storageTrouble, withdraw } from "./notices.js";

const CHECKPOINT_MS = 2000;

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
let queue = Promise.resolve();

export const hasUnsavedChat = () => unsaved.size > 0 || [...chats.values()].some((chat) => chat.isBusy);

export function loadChats() {
  return inTurn(async () => {
    for (const [id, record] of await database.readAll()) adopt(id, record);
  });
}

/** It joins the library with its first message. */
export function newChat() {
  const chat = new Chat();
  let checkpoint = 0;
  chat.addEventListener("change", (event) => {
    if (chat.isDiscarded) return;
    chats.set(chat.id, chat);
    unsaved.set(chat, event);
    announce();
    inTurn(saveAll);
  });
  chat.addEventListener("progress", (event) => {
    if (chat.isDiscarded || event.timeStamp < checkpoint) return;
    checkpoint = event.timeStamp + CHECKPOINT_MS;
    unsaved.set(chat, event);
    inTurn(saveAll);
  });
  return chat;
}

export function deleteChat(id) {
  return inTurn(async () => {
    // One that never reached storage can be deleted even where storage is blocked.
    if (chats.get(id)?.revision !== 0) await database.remove(id);
    forget(id);
    writeNote(draftOf(id), "");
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
      if (unsaved.get(chat) === change) unsaved.delete(chat);
      if (change.type === "change") otherTabs?.postMessage(chat.id);
    } catch (error) {
      refused.add(chat);
      report(error);
    }
  }
  if (!refused.size) withdraw("chats");
}

async function save(chat) {
  const isAsSeen = (stored) => stored === undefined || (!flawOfChat(stored) && stored.revision === chat.revision);
  const isSaved = await database.write(chat.id, { ...chat.record, revision: chat.revision + 1 }, isAsSeen);
  if (isSaved) chat.revision += 1;
  return isSaved;
}

/** Another tab got there first, so this tab's version becomes a chat of its own. */
async function branch(chat) {
  const { id, title } = chat;
  chats.delete(id);
  Object.assign(chat, { id: newId(), revision: 0, title: `${title} (copy)` });
  chats.set(chat.id, chat);
  writeNote(draftOf(chat.id), readNote(draftOf(id)));
  notify(chat.id, `Another tab changed this chat too. Both versions are kept: this tab's is “${chat.title}”.`);
  announce();
  await reread(id);
}

async function reread(id) {
  const record = await database.read(id);
  const chat = chats.get(id);
  if (chat && (chat.isBusy || unsaved.has(chat))) return; // Its next save settles the matter.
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
    chats.get(id).restore(id, record);
  }
}

function forget(id) {
  const chat = chats.get(id);
  chat?.discard();
  unsaved.delete(chat);
  refused.delete(chat);
  chats.delete(id);
  unreadable.delete(id);
}
