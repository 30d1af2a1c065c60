"""Fits a conversation to what a chat template knows, and writes out the tools that it does not."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any

from forecheck.errors import PromptError
from forecheck.text.chat_template import ChatTemplate
from forecheck.text.messages import Message
from forecheck.text.structured.markup import END_RESULT, HERMES, LLAMA, RESULT, CallFormat
from forecheck.text.structured.schemas import Json

_INSTRUCTIONS = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\n\n"
    "To call one, write its name and its arguments as JSON, in this form:\n{call}\n"
    "If no function is needed, or once you have its result, answer in plain words."
)

# A made-up exchange, to see what a template does with each part.
_SYSTEM = {"role": "system", "content": "probe_system"}
_QUESTION = {"role": "user", "content": "?"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "A tool.", "parameters": _PARAMETERS}}
_CALL = {"id": "probecall", "type": "function", "function": {"name": "probe_tool", "arguments": {"key": "probe_value"}}}
_RESULT = {"role": "tool", "tool_call_id": "probecall", "name": "probe_tool", "content": "probe_result"}


class Conversations:
    """A template is judged by what it renders. One whose calls could not be parsed is taken to know no tools."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    @property
    def call_format(self) -> CallFormat:
        return self._own_format or HERMES

    def render(self, messages: list[Message], tools: list[Json], variables: Json) -> str:
        if not re.search("['\"]developer['\"]", self._template.source):
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        leading = [m["content"] for m in takewhile(lambda m: m["role"] == "system", messages)]
        if len(leading) > 1 and not self._takes_two_system_messages:
            messages = [messages[0] | {"content": "\n\n".join(leading)}, *messages[len(leading) :]]
        if tools or any("tool_calls" in message for message in messages):
            if not self._own_format:
                messages = list(_as_plain_turns(messages))
            elif not self._takes_several_calls:
                messages = [single for message in messages for single in _one_call_each(message)]
        if tools and not self._lists_tools:
            messages, tools = self._with_instructions(messages, tools), []
        return self._template.render(messages, tools, variables)

    def _with_instructions(self, messages: list[Message], tools: list[Json]) -> list[Message]:
        listed = "\n".join(_to_json(tool["function"]) for tool in tools)
        text = _INSTRUCTIONS.format(tools=listed, call=self.call_format.write("NAME", '{"PARAMETER": VALUE}'))
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
        if "probe_system" in self._try([_SYSTEM, _QUESTION]):
            return [{"role": "system", "content": text}, *messages]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]

    @cached_property
    def _own_format(self) -> CallFormat | None:
        shown = _packed(self._exchange(calls=1))
        known = (
            form for form in (HERMES, LLAMA) if _packed(form.write("probe_tool", '{"key": "probe_value"}')) in shown
        )
        return next(known, None) if "probe_result" in shown else None

    @cached_property
    def _lists_tools(self) -> bool:
        is_foreign = not self._own_format and "probe_value" in self._exchange(calls=1)
        return not is_foreign and "probe_tool" in self._try([_QUESTION], [_TOOL])

    @cached_property
    def _takes_several_calls(self) -> bool:
        return self._exchange(calls=2).count("probe_value") > 1

    @cached_property
    def _takes_two_system_messages(self) -> bool:
        return self._try([_SYSTEM, _SYSTEM, _QUESTION]).count("probe_system") > 1

    def _exchange(self, calls: int) -> str:
        answer = {"role": "assistant", "content": "", "tool_calls": [_CALL] * calls}
        return self._try([_QUESTION, answer, *[_RESULT] * calls], [_TOOL])

    def _try(self, messages: Sequence[Message], tools: Sequence[Json] = ()) -> str:
        try:
            return self._template.render(messages, tools, {})
        except PromptError:
            return ""


def _as_plain_turns(messages: list[Message]) -> Iterator[Message]:
    """Calls become the assistant's text, and a run of results one message of the user's."""
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            yield {"role": "user", "content": "\n".join(f"{RESULT}\n{m['content']}\n{END_RESULT}" for m in run)}
            continue
        for message in map(dict, run):
            functions = [call["function"] for call in message.pop("tool_calls", ())]
            calls = [HERMES.write(function["name"], _to_json(function["arguments"])) for function in functions]
            yield message | {"content": HERMES.separator.join(filter(None, [message["content"], *calls]))}


def _one_call_each(message: Message) -> list[Message]:
    calls = enumerate(message.get("tool_calls", ()))
    return [message | {"content": "" if i else message["content"], "tool_calls": [call]} for i, call in calls] or [
        message
    ]


def _to_json(value: Any) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as cause:
        raise PromptError(f"A tool call's arguments cannot be written as JSON: {cause}.") from None


def _packed(text: str) -> str:
    return "".join(text.split())
