"""Asks one question on any of the server's APIs, streamed or not, and reads the answer from the wire."""

import json
from typing import NamedTuple

HELLO = [{"role": "user", "content": "hello"}]
CHATS = ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat", "/api/generate")
COMPLETIONS = ("/v1/completions", "/completions", "/completion")


class Answer(NamedTuple):
    text: str
    thought: str


def prompt_of(path):
    """The prompt that the Python library must be given to answer as this route does."""
    return HELLO if path in CHATS else "hello"


def ask(server, path, stream, options, **fields):
    """Ollama takes the `options` in an object of their own, and the other APIs beside the `fields`."""
    question = {"messages": HELLO} if "chat" in path or "messages" in path else {"prompt": "hello"}
    body = {"model": "any", "stream": stream, **({"input": "hello"} if "responses" in path else question), **fields}
    return answer_to(server, path, body | ({"options": options} if path.startswith("/api/") else options))


def objects_of(reply):
    assert reply.status_code == 200, reply.text
    lines = (line.removeprefix("data: ") for line in reply.text.split("\n"))
    objects = [json.loads(line) for line in lines if line.startswith("{")]
    assert not any(each.get("error") for each in objects), reply.text
    return objects


def answer_to(server, path, body):
    parts = [_read(path, each) for each in objects_of(server.http.post(path, json=body))]
    return Answer(*("".join(part or "" for part in column) for column in zip(*parts, strict=True)))


def _read(path, sent):
    if path.startswith("/api/"):
        message = sent.get("message", sent)
        return message.get("content", message.get("response")), message.get("thinking")
    if "responses" in path:
        items = sent.get("response", sent).get("output", [])
        kinds = ("message", "reasoning")
        return ["".join(item["content"][0]["text"] for item in items if item["type"] == kind) for kind in kinds]
    if "messages" in path:
        blocks = sent.get("content") or [sent.get("delta", {})]
        return ["".join(block.get(key, "") for block in blocks) for key in ("text", "thinking")]
    if "choices" not in sent:
        return sent["content"], ""
    choice = (sent["choices"] or [{}])[0]
    message = choice.get("message") or choice.get("delta") or {}
    return choice.get("text") or message.get("content"), message.get("reasoning_content")
