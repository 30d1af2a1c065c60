"""Builds chat messages for the protocols that send a turn as several blocks or items."""

from collections.abc import Sequence

from forecheck.server.body import Json

# A request that failed on it would fail on every later turn too.
LEFT_OUT = "[Here the tool gave something other than text, which this model cannot read.]"


class Turns:
    def __init__(self) -> None:
        self.messages: list[Json] = []

    def say(self, role: str, text: str, thoughts: Sequence[Json] = ()) -> None:
        if role == "assistant":
            self._answer()["content"] += [*thoughts, {"type": "text", "text": text}]
        else:
            self.messages.append({"role": role, "content": text})

    def think(self, text: str) -> None:
        if text:
            self._answer()["content"].append({"type": "thinking", "thinking": text})

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        calls = self._answer().setdefault("tool_calls", [])
        calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})

    def result(self, call_id: str, text: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def _answer(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": []})
        return self.messages[-1]
