// A turn is a question and its answer, as plain data. This module turns them into the messages that the model is given.

import { isFinished, newAnswer, textOf } from "./answer.js";

/** `parent` is the index of the turn before this one, and `start` is the number of oldest turns to leave out. */
export function newTurn(parent, question, { model, system, schema, options }, start) {
  const answer = newAnswer(model);
  return { parent, question, system, schema, options, start, isLeftOut: false, answer, comparison: null };
}

/** Whether the turn has an answer to give the model. A broken or stopped answer counts once it has any text. */
export const hasReply = ({ answer }) => isFinished(answer) || textOf(answer) !== "";

export const hasText = ({ question, answer, comparison }, matches) =>
  matches(question) || [answer, comparison].some((each) => each && (matches(textOf(each)) || matches(each.reasoning)));

export function messagesOf({ system, question }, history = []) {
  const messages = system ? [{ role: "system", content: system }] : [];
  // Many chat templates refuse two user messages in a row, so a question with no reply is joined to the next one.
  let questions = [];
  for (const turn of history) {
    questions.push(turn.question);
    if (!hasReply(turn)) continue;
    messages.push(userMessage(questions), { role: "assistant", content: textOf(turn.answer) });
    questions = [];
  }
  return [...messages, userMessage([...questions, question])];
}

const userMessage = (questions) => ({ role: "user", content: questions.join("\n\n") });
