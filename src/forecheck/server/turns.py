"""Builds chat messages for the protocols that send a turn as several blocks or items."""

from forecheck.server.body import Json

# A request that failed on it would fail on every later turn too.
LEFT_OUT = "[Here the tool gave something other than text, which this model cannot read.]"


class Turns:
    def __init__(self) -> None:
        self.messages: list[Json] = []
        self._places: dict[str, int] = {}  # of the latest turn's calls, by their ids

    def say(self, role: str, text: str) -> None:
        if role == "assistant":
            self._answer()["content"].append({"type": "text", "text": text})
        else:
            self.messages.append({"role": role, "content": text})

    def think(self, text: str) -> None:
        if text:
            self._answer()["content"].append({"type": "thinking", "thinking": text})

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        calls = self._answer().setdefault("tool_calls", [])
        self._places[call_id] = len(calls)
        calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})

    def result(self, call_id: str, text: str) -> None:
        """Clients send results as they come, but most templates show only by their order which is whose."""
        messages, index = self.messages, len(self.messages)
        while index and self._places.get(messages[index - 1].get("tool_call_id", ""), -1) > self._place(call_id):
            index -= 1
        messages.insert(index, {"role": "tool", "tool_call_id": call_id, "content": text})

    def _place(self, call_id: str) -> int:
        return self._places.get(call_id, len(self._places))

    def _answer(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": []})
            self._places.clear()
        return self.messages[-1]
