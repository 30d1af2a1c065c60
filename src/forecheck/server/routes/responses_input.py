"""Reads a request to `/v1/responses` as chat messages and options."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from forecheck.server.body import Json
from forecheck.server.errors import unsupported
from forecheck.server.fields import ChatFields, Content, Format, Limit, Many, Shape, text_of

_REQUIRED = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
}


class Item(Shape):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Content | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if missing := [name for name in _REQUIRED[self.type] if getattr(self, name) is None]:
            raise ValueError(f"a {self.type} needs {' and '.join(missing)}")
        return self


class Text(Shape):
    format: Format | None = None
    verbosity: Literal["medium"] = "medium"


class Reasoning(Shape):
    effort: str | None = None


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class Request(ChatFields):
    input: Annotated[Many[Item], Field(min_length=1), BeforeValidator(_as_items)]
    instructions: str | None = None
    max_output_tokens: Limit = None
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: Many[str] = Field(default_factory=list)
    metadata: Json = Field(default_factory=dict)

    def token_limit(self) -> int | None:
        return self.max_output_tokens or super().token_limit()

    def options(self) -> Json:
        choice = self.tool_choice
        if isinstance(choice, dict) and choice.get("type") == "function":
            choice = {"type": "function", "function": {"name": choice.get("name")}}
        return {
            **super().options(),
            **self.tool_options([_chat_tool(tool, index) for index, tool in enumerate(self.tools)], choice),
            "logprobs": self.top_logprobs or (0 if "message.output_text.logprobs" in self.include else None),
            "json_schema": self.text.format and self.text.format.required_schema(),
            "template_options": self.variables(self.reasoning.effort),
        }

    def messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            if item.type == "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text_of(item.output)})
            elif item.type == "message" and item.role != "assistant":
                messages.append({"role": item.role, "content": text_of(item.content)})
            else:
                # The assistant's thoughts, text and calls are several items here, and one turn in a template.
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                _add_to_turn(messages[-1], item)
        return messages


def _add_to_turn(turn: Json, item: Item) -> None:
    if item.type == "function_call":
        function = {"name": item.name, "arguments": item.arguments}
        turn.setdefault("tool_calls", []).append({"id": item.call_id, "type": "function", "function": function})
    elif text := text_of(item.content):
        key = "reasoning_content" if item.type == "reasoning" else "content"
        turn[key] = turn.get(key, "") + text


def _chat_tool(tool: Json, index: int) -> Json:
    if tool.get("type") != "function":
        raise unsupported(f"tools[{index}].type", "Use function tools.", f"tools of type {tool.get('type')!r:.40}")
    kept = ("name", "description", "parameters", "strict")
    return {"type": "function", "function": {name: tool[name] for name in kept if tool.get(name) is not None}}
