// The settings, which all chats and tabs share. A field's name names its note, and for a number its request field too.

import { find } from "./elements.js";
import { readNote, watchNotes, writeNote } from "./notes.js";

const form = find("#settings form");
const fields = [...form.querySelectorAll("[name]"), ...document.querySelectorAll("#view [name]")];
const formFields = fields.filter((field) => field.form === form);
const { system, prediction, schema, reasoning_effort } = form.elements;

/** The system prompt, the schema and the request's other fields. If one is wrong, this shows which and gives null. */
export function readSettings() {
  if (!form.checkValidity()) {
    find("#settings").showModal();
    form.reportValidity();
    return null;
  }
  const numbers = fields.filter((field) => field.type === "number" && field.value);
  const options = {
    // There is always a seed, so that any answer can be compared afterwards.
    seed: Math.floor(Math.random() * 1e6),
    ...Object.fromEntries(numbers.map((field) => [field.name, field.valueAsNumber])),
  };
  if (reasoning_effort.value) options.reasoning_effort = reasoning_effort.value;
  if (prediction.value) options.prediction = { type: "content", content: prediction.value };
  return { system: system.value, schema: schema.value.trim(), options };
}

function load(field) {
  const text = readNote(`setting:${field.name}`);
  if (field.type === "checkbox") field.checked = text ? text === "on" : field.defaultChecked;
  else field.value = text;
}

function save(field) {
  writeNote(`setting:${field.name}`, field.type === "checkbox" ? (field.checked ? "on" : "off") : field.value);
}

const clearedNote = (field) => `cleared:${field.name}`;
const restorable = () => formFields.filter((field) => !field.value && readNote(clearedNote(field)));

function clearAll() {
  for (const field of formFields) if (field.value) writeNote(clearedNote(field), field.value);
  form.reset();
  formFields.forEach(save);
  refreshForm();
}

/** Undoes a reset. A field that was filled in since keeps its new value. */
function restoreCleared() {
  for (const field of restorable()) {
    field.value = readNote(clearedNote(field));
    save(field);
    writeNote(clearedNote(field), "");
  }
  find("#reset-settings").focus();
  refreshForm();
}

function refreshForm() {
  try {
    if (schema.value.trim()) JSON.parse(schema.value);
    schema.setCustomValidity("");
  } catch (error) {
    schema.setCustomValidity(`This is not valid JSON: ${error.message}`);
  }
  // The count of active settings is shown, or a setting from last week would shape answers unseen.
  find("#open-settings .count").textContent = formFields.filter((field) => field.value).length || "";
  find("#restore-settings").hidden = !restorable().length;
}

for (const field of fields) {
  load(field);
  field.addEventListener("input", () => {
    save(field);
    refreshForm();
  });
}
refreshForm();
watchNotes((name) => {
  fields.filter((field) => name === `setting:${field.name}`).forEach(load);
  refreshForm();
});
find("#open-settings").addEventListener("click", () => find("#settings").showModal());
find("#reset-settings").addEventListener("click", clearAll);
find("#restore-settings").addEventListener("click", restoreCleared);
