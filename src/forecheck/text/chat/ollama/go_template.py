"""Renders a Go template, which is the `TEMPLATE` of a Modelfile, as Ollama does."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from forecheck.errors import ModelError, OptionError
from forecheck.text.chat.go.functions import SHORT_CIRCUITS
from forecheck.text.chat.go.interpreter import Interpreter
from forecheck.text.chat.go.parser import parse
from forecheck.text.chat.go.syntax import Block, GoTemplateError, LimitError, Node, Nodes, Path, Pipeline, paths_in
from forecheck.text.chat.go.values import Map
from forecheck.text.chat.messages import Message, check_message
from forecheck.text.chat.ollama.template_data import FUNCTIONS, go_messages, go_tools
from forecheck.text.chat.template import ChatTemplate, refusal
from forecheck.text.infill import Infill

# The steps that one prompt may take. Published templates take under 200 for a message.
_BASE_STEPS, _STEPS_PER_ITEM, _MAX_STEPS = 200_000, 10_000, 20_000_000
_PRINT_RESPONSE = Pipeline(((Path(".", ("Response",)),),))
# The nearest of the three levels that templates know.
_THINK_LEVELS = {"minimal": "low", "xhigh": "high", "max": "high"}


class GoTemplate(ChatTemplate):
    needs_start_token = always_prompts = True

    def __init__(self, source: str) -> None:
        self.source = source

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[object],
        options: Mapping[str, Any],
        add_generation_prompt: bool = True,
    ) -> str:
        return self._run(self._chat_runs(messages, tools, options), len(messages) + len(tools))

    @property
    def can_infill(self) -> bool:
        return self._has_field("suffix")

    @property
    def has_thinking_switch(self) -> bool:
        return self._has_field("think")

    def render_infill(self, prefix: str, suffix: str) -> str:
        values = {"Prompt": prefix, "Suffix": suffix, "Response": ""}
        return self._run([(self._with_response, values | self._thinking_values({}))], 0)

    @cached_property
    def names(self) -> set[str]:
        """The fields that the template names, in lower case. Ollama tells from them what a template can do."""
        return {
            field.lower() for path in paths_in(*self._nodes) if isinstance(path.start, str) for field in path.fields
        }

    @cached_property
    def thinks(self) -> bool:
        """Whether Ollama counts the model as one that reasons, which it does if it finds tags around `.Thinking`."""
        return _find_thinking_tags(self._nodes, in_messages=False) == {"opening", "closing"}

    def _has_field(self, name: str) -> bool:
        with suppress(ModelError):  # A broken template fails only the requests that use it.
            return name in self.names
        return False

    @cached_property
    def _nodes(self) -> Nodes:
        """The syntax tree, parsed on first use so that a model with a broken template still completes plain text."""
        try:
            return parse(self.source, {*FUNCTIONS, *SHORT_CIRCUITS})
        except GoTemplateError as cause:
            raise _unusable(cause) from None

    @cached_property
    def _with_response(self) -> Nodes:
        return self._nodes if self.names & {"messages", "response"} else (*self._nodes, _PRINT_RESPONSE)

    def _chat_runs(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[object], options: Mapping[str, Any]
    ) -> Iterator[tuple[Nodes, dict[str, Any]]]:
        """The nodes and the data of each run. A template without `.Messages` is run once for each exchange."""
        merged, thinking = _merge_neighbours(messages), self._thinking_values(options)
        if "messages" in self.names:
            system = "\n\n".join(each["content"] for each in merged if each["role"] == "system")
            values = {"System": system, "Messages": go_messages(merged), "Tools": go_tools(tools)}
            yield self._nodes, values | {"Response": ""} | thinking
        else:
            *finished, last = _exchanges(merged)
            yield from ((self._with_response, each | thinking) for each in finished)
            yield _up_to_response(self._with_response) or self._with_response, last | thinking

    def _run(self, runs: Iterable[tuple[Nodes, dict[str, Any]]], num_items: int) -> str:
        interpreter = Interpreter(FUNCTIONS, min(_BASE_STEPS + _STEPS_PER_ITEM * num_items, _MAX_STEPS))
        try:
            return "".join(interpreter.run(nodes, Map(values)) for nodes, values in runs)
        except LimitError as cause:  # Not a refusal, after which every repair would be tried, each up to the limit.
            raise _unusable(cause) from None
        except (GoTemplateError, RecursionError) as cause:
            raise refusal(cause) from None

    def _thinking_values(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Ollama's `think`, from the options that Jinja templates take. It is on by default if the model reasons."""
        effort, wanted = options.get("reasoning_effort"), options.get("enable_thinking")
        if wanted is None and (effort or self.thinks):
            wanted = effort != "none"
        level = _THINK_LEVELS.get(str(effort), str(effort)) if effort and effort != "none" else "medium"
        return {"Think": bool(wanted), "ThinkLevel": level if wanted else "", "IsThinkSet": wanted is not None}


def render_go_template(
    source: str, prompt: Sequence[Mapping[str, Any]] | Infill, template_options: Mapping[str, Any] | None = None
) -> str:
    """The text that Ollama would make of messages, or of a prefix and a suffix, with this Go template."""
    template = GoTemplate(source)
    try:
        if isinstance(prompt, Infill):
            return template.render_infill(prompt.prefix, prompt.suffix)
        messages = [check_message(message, index) for index, message in enumerate(prompt)]
        return template.render(messages, [], template_options or {})
    except ModelError as error:  # The template is the caller's, so the model is not at fault.
        raise OptionError(f"The Go template cannot be run: {error.__context__}.", param="template") from None


def _unusable(cause: GoTemplateError) -> ModelError:
    return ModelError(
        f"The model's Go template cannot be run: {cause}. "
        "Supply another with --chat-template, or chat_template in Python."
    )


def _merge_neighbours(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Joins neighbours of one role, except tool results. Ollama would lose a later one's calls, so it stays apart."""
    groups: list[list[Mapping[str, Any]]] = []
    for message in messages:
        if not isinstance(message["content"], str | None):
            raise GoTemplateError("the content of a message must be text")
        if groups and groups[-1][0]["role"] == message["role"] != "tool" and "tool_calls" not in message:
            groups[-1].append(message)
        else:
            groups.append([message])
    return [{**group[0], "content": "\n\n".join(each["content"] or "" for each in group)} for group in groups]


def _exchanges(messages: list[Message]) -> Iterator[dict[str, Any]]:
    """Groups messages as a system prompt, a question and its answer. Other roles are left out, for a repair to find."""
    empty = {"System": "", "Prompt": "", "Response": ""}
    fields, exchange = {"system": "System", "user": "Prompt", "assistant": "Response"}, empty
    for message in messages:
        field = fields.get(message["role"])
        if (field in ("System", "Prompt") and exchange["Response"]) or (field == "System" and exchange["Prompt"]):
            yield exchange
            exchange = empty
        if field:
            exchange = exchange | {field: message["content"]}
    yield exchange


def _up_to_response(nodes: Nodes) -> Nodes:
    """The nodes up to the first action with `.Response`, where the model is to write. Empty if there is none."""
    for index, node in enumerate(nodes):
        if isinstance(node, Block):
            if body := _up_to_response(node.body):
                return (*nodes[:index], replace(node, body=body, otherwise=()))
            if otherwise := _up_to_response(node.otherwise):
                return (*nodes[:index], replace(node, otherwise=otherwise))
        elif _reads(node, "Response"):
            return nodes[: index + 1]
    return ()


def _find_thinking_tags(nodes: Nodes, in_messages: bool) -> set[str]:
    """Which ends have text, of the lists of nodes that read `.Thinking` in a loop over `.Messages`."""
    found: set[str] = set()
    for node in nodes:
        in_loop = in_messages
        if isinstance(node, Block):
            in_loop = _reads(node.pipeline, "Messages") if node.keyword == "range" else in_messages
            found |= _find_thinking_tags(node.body, in_loop) | _find_thinking_tags(node.otherwise, in_loop)
        if in_loop and _reads(node.pipeline if isinstance(node, Block) else node, "Thinking"):
            ends = {"opening": nodes[0], "closing": nodes[-1]}
            found |= {name for name, end in ends.items() if isinstance(end, str) and end.strip()}
    return found


def _reads(node: Node, field: str) -> bool:
    """Whether the node has `.Field`. Like Ollama, this overlooks `$variable.Field`."""
    return any(path.start == "." and path.fields[:1] == (field,) for path in paths_in(node))
