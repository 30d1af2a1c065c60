// The conversation and its controls. One answer runs at a time, so that a comparison's runs never share the cores.

import { modelName } from "./api.js";
import { Turn } from "./turn.js";

const find = (selector) => document.querySelector(selector);
const composer = find("#composer");
const fields = composer.elements;
const turns = [];
let model = null;
let running = null;

async function send() {
  const question = fields.message.value;
  if (!question.trim()) return;
  await occupy(async (signal) => {
    await findModel();
    const turn = new Turn(requestBody(question));
    turn.compareButton.addEventListener("click", () => occupy((signal) => turn.compare(signal)));
    turns.push(turn);
    find("#turns").append(turn.article);
    fields.message.value = "";
    isFollowing = true;
    await turn.ask(signal);
    if (!turn.messages.length && turns.includes(turn)) fields.message.value ||= question;
  });
}

function requestBody(question) {
  const number = (name) => (fields[name].value === "" ? undefined : fields[name].valueAsNumber);
  const { system, prediction, schema } = fields;
  return {
    model,
    messages: [
      ...(system.value ? [{ role: "system", content: system.value }] : []),
      ...turns.flatMap((turn) => turn.messages),
      { role: "user", content: question },
    ],
    temperature: number("temperature"),
    max_tokens: number("max_tokens"),
    // There is always a seed, so that any answer can be compared afterwards.
    seed: number("seed") ?? Math.floor(Math.random() * 1e6),
    prediction: prediction.value ? { type: "content", content: prediction.value } : undefined,
    response_format: schema.value.trim() ? responseFormat(schema.value) : undefined,
  };
}

function responseFormat(schema) {
  try {
    return { type: "json_schema", json_schema: { name: "answer", schema: JSON.parse(schema) } };
  } catch (error) {
    throw new Error(`The JSON schema in Settings is not valid JSON: ${error.message}`);
  }
}

async function findModel() {
  find("#model").textContent = model ??= await modelName();
}

/** Does work that Stop can end, unless other work is under way. */
async function occupy(work) {
  if (running) return;
  setRunning(new AbortController());
  find("#problem").textContent = "";
  await work(running.signal).catch(showProblem);
  setRunning(null);
}

function setRunning(controller) {
  const hadFocus = document.activeElement.matches("#send, #stop, .compare");
  running = controller;
  find("#send").hidden = Boolean(running);
  find("#stop").hidden = !running;
  for (const turn of turns) turn.compareButton.disabled = Boolean(running);
  if (hadFocus) (running ? find("#stop") : fields.message).focus();
}

function showProblem(error) {
  find("#problem").textContent = error.message;
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
// The browser can point at a bad setting only while it is in view.
composer.addEventListener("invalid", () => (find("#settings").open = true), { capture: true });
fields.message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
});
find("#stop").addEventListener("click", () => running.abort());
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
});
find("#new-chat").addEventListener("click", () => {
  running?.abort();
  turns.length = 0;
  find("#turns").replaceChildren();
  fields.message.focus();
});

// The view follows a growing answer until the reader scrolls up, and again once they return to the end.
const main = find("main");
let isFollowing = true;
let lastTop = 0;
main.addEventListener("scroll", () => {
  const isAtEnd = main.scrollHeight - main.clientHeight - main.scrollTop < 8;
  isFollowing = isAtEnd || (isFollowing && main.scrollTop >= lastTop);
  lastTop = main.scrollTop;
});
new ResizeObserver(() => {
  if (isFollowing && turns.length) main.scrollTop = main.scrollHeight;
}).observe(find("#turns"));

findModel().catch(showProblem);
