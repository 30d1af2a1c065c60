// The settings, which all chats and tabs share. A field's name is its note's, and a number's is the request's too.

import { find } from "./elements.js";
import { readNote, watchNotes, writeNote } from "./notes.js";

const form = find("#settings form");
const fields = [...form.querySelectorAll("[name]"), ...document.querySelectorAll("#view [name]")];
const { system, prediction, schema, reasoning_effort } = form.elements;

/** The system prompt and the request's other fields. If a setting is wrong, this shows which and gives null. */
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
  if (schema.value.trim()) {
    const json_schema = { name: "answer", schema: JSON.parse(schema.value) };
    options.response_format = { type: "json_schema", json_schema };
  }
  return { system: system.value, options };
}

function load(field) {
  const text = readNote(`setting:${field.name}`);
  if (field.type === "checkbox") field.checked = text ? text === "on" : field.defaultChecked;
  else field.value = text;
}

function save(field) {
  writeNote(`setting:${field.name}`, field.type === "checkbox" ? (field.checked ? "on" : "off") : field.value);
}

function review() {
  try {
    if (schema.value.trim()) JSON.parse(schema.value);
    schema.setCustomValidity("");
  } catch (error) {
    schema.setCustomValidity(`This is not valid JSON: ${error.message}`);
  }
  // A setting from last week would otherwise shape answers unseen.
  find("#open-settings .count").textContent = fields.filter((field) => field.form === form && field.value).length || "";
}

for (const field of fields) {
  load(field);
  field.addEventListener("input", () => {
    save(field);
    review();
  });
}
review();
watchNotes((name) => {
  fields.filter((field) => name === `setting:${field.name}`).forEach(load);
  review();
});
find("#open-settings").addEventListener("click", () => find("#settings").showModal());
find("#reset-settings").addEventListener("click", () => {
  form.reset();
  fields.filter((field) => field.form === form).forEach(save);
  review();
});
