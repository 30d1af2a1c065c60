// Puts the page together. The address names the open chat, so that a reload, Back and a new tab all find it.

import { connectComposer, focusComposer, showComposer, submitOnEnter } from "./composer.js";
import { find, fromTemplate, showDialog } from "./elements.js";
import { hasUnsavedChat, library, loadChats, newChat } from "./library.js";
import { hasUnsavedMessage } from "./notes.js";
import { chosenModel, preferModel, refreshPicker } from "./picker.js";
import { readSettings } from "./settings.js";
import { showSidebar } from "./sidebar.js";
import { Transcript } from "./transcript.js";

let chat = newChat();
/** The address as this module last saw or set it. */
let hash = location.hash;

const transcript = new Transcript({
  retry: ({ question }) => withSetup((setup) => chat.replaceLast(question, setup)),
  makeRoom: () => withSetup((setup) => chat.makeRoom(setup)),
  moveOn: ({ question }) =>
    withSetup((setup) => {
      history.pushState(null, "", "#");
      openAddressed();
      return chat.ask(question, setup);
    }),
  compare: (turn) => {
    chat.compare(turn);
    focusComposer();
  },
  edit: async (turn) => {
    if (!readSettings()) return; // Better now than after the editing.
    const field = find("#editor textarea");
    field.value = turn.question;
    if ((await showDialog(find("#editor"))) !== "send" || !field.value.trim()) return;
    // Another tab may have gone on meanwhile, and its turn must not be replaced.
    const isLast = turn === chat.turns.at(-1);
    withSetup((setup) => (isLast ? chat.replaceLast(field.value, setup) : chat.ask(field.value, setup)));
  },
});

/** Starts an answer with the present model and settings, unless one is under way or a setting is wrong. */
function withSetup(start) {
  const settings = !chat.isBusy && readSettings();
  if (!settings) return false;
  // How the answer went may show that the server has restarted, or has loaded a model.
  start({ model: chosenModel(), ...settings }).then(refreshPicker);
  focusComposer();
  return true;
}

function openAddressed() {
  hash = location.hash;
  chat = library.chats.get(hash.slice(1)) ?? newChat();
  const model = history.state?.model ?? chat.turns.at(-1)?.answer.model;
  if (model) preferModel(model);
  show();
  focusComposer();
}

function show() {
  if (location.hash !== hash) return; // The reader is on the way to another chat, and its "hashchange" follows.
  if (chat.isDiscarded) chat = newChat();
  hash = chat.turns.length ? `#${chat.id}` : "";
  if (location.hash !== hash) history.replaceState(null, "", hash || "#");
  document.title = chat.title ? `${chat.title} · Forecheck` : "Forecheck";
  showSidebar(chat);
  transcript.show(chat);
  showComposer(chat);
}

for (const place of document.querySelectorAll(".legend")) place.append(fromTemplate("legend"));
find("#open-guide").addEventListener("click", () => find("#guide").showModal());
// The choice then outlasts a reload, until an answer records it.
find("#model").addEventListener("change", () => history.replaceState({ model: chosenModel() }, ""));
find("#new-chat").addEventListener("click", focusComposer);
submitOnEnter(find("#editor textarea"));
connectComposer({ send: (question) => withSetup((setup) => chat.ask(question, setup)), stop: () => chat.stop() });
addEventListener("beforeunload", (event) => (hasUnsavedChat() || hasUnsavedMessage()) && event.preventDefault());

await loadChats();
library.addEventListener("change", show);
addEventListener("hashchange", openAddressed);
openAddressed();
refreshPicker();
