// The server's routes. Every failure is thrown as an Error whose message a person can act on.

import { askForKey, keyHeaders } from "./key.js";

export async function modelName() {
  const response = await request("v1/models");
  return (await response.json()).data[0].id;
}

/** Yields the chunks of a streamed answer. */
export async function* streamChat(body, signal) {
  const response = await request("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, stream: true, show_speculation: true }),
    signal,
  });
  for await (const line of lines(response)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
  throw new Error("The connection was lost before the answer ended.");
}

async function request(route, options = {}) {
  for (;;) {
    const response = await fetch(route, { ...options, headers: { ...options.headers, ...keyHeaders() } }).catch(() => {
      throw new Error("The server cannot be reached.");
    });
    if (response.ok) return response;
    if (response.status === 401 && (await askForKey())) continue;
    // A proxy's own errors are not in OpenAI's shape.
    const body = await response.json().catch(() => null);
    throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
  }
}

/** The whole lines of a response, up to its end or a break in the connection. */
async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const whole = (unfinished + value).split("\n");
    unfinished = whole.pop();
    yield* whole;
  }
}
