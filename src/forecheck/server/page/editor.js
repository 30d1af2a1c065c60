// The dialog that edits a question. What is typed there is kept until it is sent or discarded.

import { submitOnEnter } from "./composer.js";
import { find, showDialog } from "./elements.js";
import { readNote, writeNote } from "./notes.js";

const field = find("#editor textarea");
const discard = find("#discard-edit");

/** Opens the dialog. The edit is saved as the note named `note`. `send` is given the text, and says if it took it. */
export async function editQuestion(question, note, send) {
  const keep = () => {
    discard.hidden = field.value === question;
    writeNote(note, discard.hidden ? "" : field.value);
  };
  field.oninput = keep;
  discard.onclick = () => {
    field.value = question;
    keep();
    field.focus();
  };
  field.value = readNote(note) || question;
  discard.hidden = field.value === question;
  const isSubmitted = (await showDialog(find("#editor"))) === "send";
  if (isSubmitted && field.value.trim() && send(field.value)) writeNote(note, "");
}

submitOnEnter(field);
