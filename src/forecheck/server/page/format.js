// The saved format, which docs/page.md describes. A change to it needs a new version, and must still read the old ones.

export const VERSION = 1;

const isText = (value) => typeof value === "string";
const isNumber = Number.isFinite;
const isObject = (value) => typeof value === "object" && value !== null;
const optional = (check) => (value) => value === null || value === undefined || check(value);
const listOf = (check) => (value) => Array.isArray(value) && value.every(check);
const shaped = (checks) => (value) =>
  isObject(value) && Object.entries(checks).every(([name, check]) => check(value[name]));

const isAnswer = shaped({
  model: optional(isText),
  tokens: listOf((token) => listOf(isText)(token) && token.length === 3),
  reasoning: isText,
  ending: optional(isText),
  error: optional(isText),
  context: optional(isNumber),
  timings: optional((timings) => isObject(timings) && Object.values(timings).every(isNumber)),
});
const isTurn = shaped({
  question: isText,
  system: isText,
  options: isObject,
  start: Number.isInteger,
  answer: isAnswer,
  comparison: optional(isAnswer),
});
const isChat = shaped({ revision: Number.isInteger, title: isText, updated: isNumber, turns: listOf(isTurn) });

/** Each says why a record cannot be read, or gives null if it can. */
export const flawOfChat = (record) => flawOf(record, isChat);
export const flawOfNote = (record) => flawOf(record, shaped({ text: isText }));

function flawOf(record, isSound) {
  if (record?.version > VERSION) return "from a newer Forecheck";
  return record?.version === VERSION && isSound(record) ? null : "damaged";
}
