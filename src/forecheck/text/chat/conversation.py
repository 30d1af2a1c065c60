"""Renders a conversation as its template does, unless that would refuse or drop a message."""

import itertools
import re
from collections.abc import Callable
from functools import cached_property, partial, reduce

from forecheck.errors import OptionError, PromptError
from forecheck.text.chat import call_text, probes, repairs
from forecheck.text.chat.detection import Detection
from forecheck.text.chat.efforts import Efforts
from forecheck.text.chat.messages import THOUGHT_WAS_PART, Message
from forecheck.text.chat.repairs import Messages, Repair
from forecheck.text.chat.results import in_call_order
from forecheck.text.chat.template import ChatTemplate
from forecheck.text.chat.tool_listing import ToolListing, undisguised
from forecheck.text.structured.markup import LLAMA
from forecheck.text.structured.schemas import Json
from forecheck.text.structured.settings import Structure

_INSTRUCTIONS = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\n\n"
    "To call one, write its name and its arguments as JSON, in this form:\n{call}\n"
    "If no function is needed, or once you have its result, answer in plain words."
)
_MARK = re.compile(r"probe(\d+)mark")
# transformers' own, which some templates look for. Its blank shows whether the template trims.
_CONTINUE = "CONTINUE_FINAL_MESSAGE_TAG "


class Conversations:
    def __init__(self, template: ChatTemplate, detection: Detection) -> None:
        self._template, self.detection = template, detection
        self.efforts, self._listing = Efforts(template), ToolListing(template)

    def render(self, messages: Messages, tools: list[Json], variables: Json, structure: Structure) -> str:
        detection, form = self.detection, self.detection.markup.calls
        if tools and detection.foreign_calls:
            raise OptionError(
                f"The model's chat template has a format for tools that cannot be parsed: {detection.foreign_calls}. "
                "Leave out the tools, or supply another template with --chat-template, or chat_template in Python.",
                param="tools",
            )
        if not re.search("['\"]developer['\"]", self._template.source):
            messages = repairs.developer_as_system(messages)
        if has_calls := any("tool_calls" in message for message in messages):
            messages = in_call_order(messages, detection.needs_own_ids)
        if (tools or has_calls) and not (detection.writes_calls or detection.foreign_calls):
            messages = repairs.calls_as_text(messages, form)
            messages = messages if detection.lists_tools else repairs.results_as_user(messages)
        if tools and not detection.lists_tools:
            messages, tools = self._with_instructions(messages, tools), []
        if structure.continues:
            messages = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + _CONTINUE}]
        write = partial(self._write, variables=self.efforts.fitted(variables), opens_turn=structure.opens_turn)
        holds = partial(_holds, write=partial(write, tools=probes.TOOLS if tools else []))
        messages, tools = _repaired(messages, self._repairs, holds), self._listing.shown_whole(tools)
        try:
            text = write(messages, tools)
        except PromptError:
            text = write(messages, self._listing.listable(tools))
        return _unclosed(text) if structure.continues else text

    def _write(self, messages: Messages, tools: list[Json], variables: Json, opens_turn: bool) -> str:
        render = partial(self._template.render, tools=tools, options=variables, opens_turn=opens_turn)
        return undisguised(call_text.render_with_text(render, self._shown(messages), self.detection.markup))

    @cached_property
    def _repairs(self) -> list[list[Repair]]:
        """Series to try. In each, those that change least come first."""
        mild: list[Repair] = [
            repairs.developer_as_system,
            repairs.one_system_message,
            repairs.others_as_user,
            repairs.results_after_calls,
            repairs.stray_results_as_user,
            repairs.with_ids,
            repairs.arguments_as_objects,
            repairs.alternating,
            repairs.one_call_each,
            partial(repairs.system_in_user, place=-1 if self._puts_system_last else 0),
        ]
        as_text = partial(repairs.calls_as_text, form=self.detection.markup.calls)
        exacting: list[Repair] = [repairs.with_empty_thoughts, repairs.arguments_as_text, repairs.null_beside_calls]
        # In Llama's format a call must begin its answer, so the model is not shown one that follows text.
        in_one_turn = [] if self.detection.markup.calls == LLAMA else [[call_text.set_aside, *mild, *exacting]]
        return [
            *in_one_turn,
            [repairs.text_before_calls, *mild, *exacting],
            [as_text, *mild],
            [as_text, repairs.results_as_user, *mild],
        ]

    @cached_property
    def _puts_system_last(self) -> bool:
        messages = [{"role": "system", "content": probes.SYSTEM}, probes.ASKED, probes.calling(content=probes.TEXT)]
        return probes.SYSTEM in probes.attempt(self._template, [*messages, probes.ASKED]).partition(probes.TEXT)[2]

    def _shown(self, messages: Messages) -> Messages:
        def shown(message: Message) -> Message:
            if THOUGHT_WAS_PART not in message:
                return message
            own = {key: value for key, value in message.items() if key != THOUGHT_WAS_PART}
            if own.get("reasoning_content") and self.detection.takes_thinking_parts:
                thought = {"type": "thinking", "thinking": own["reasoning_content"]}
                own["content"] = [thought, {"type": "text", "text": own["content"]}]
            return own

        return list(map(shown, messages))

    def _with_instructions(self, messages: Messages, tools: list[Json]) -> Messages:
        listed = "\n".join(repairs.to_json(tool["function"]) for tool in tools)
        form = self.detection.markup.calls
        call = form.write([("NAME", {"PARAMETER": "VALUE"} if form.members else '{"PARAMETER": VALUE}')])
        text, (first, *rest) = _INSTRUCTIONS.format(tools=listed, call=call), messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
        return [{"role": "system", "content": text}, *messages]


def _holds(messages: Messages, write: Callable[[Messages], str]) -> bool:
    """Whether the template shows every message and call, which is tried with a mark in place of each."""
    numbers, wanted = itertools.count(), set[str]()

    def mark(is_wanted: bool = True) -> str:
        number = str(next(numbers))
        wanted.update([number] * is_wanted)
        return f"probe{number}mark"

    def marked(message: Message) -> Message:
        calls = [call | {"function": marked_call(call["function"])} for call in message.get("tool_calls", ())]
        # A template may leave out thoughts by design. Blanks beside calls are not worth a repair.
        own = {key: mark(False) for key in ("reasoning_content", "thinking") if message.get(key)}
        texts = (key for key in ("content", call_text.SET_ASIDE) if message.get(key))
        own |= {key: mark(not (calls and message[key].isspace())) for key in texts}
        return message | own | ({"tool_calls": calls} if calls else {})

    def marked_call(function: Json) -> Json:
        return function | {"arguments": mark() if isinstance(function["arguments"], str) else {"key": mark()}}

    try:
        shown = write(list(map(marked, messages)))
    except PromptError:
        return False
    return bool(shown) and wanted <= set(_MARK.findall(shown))


def _repaired(messages: Messages, series: list[list[Repair]], holds: Callable[[Messages], bool]) -> Messages:
    """With as few repairs as will do. If none will, the template has the last word."""
    if holds(messages):
        return messages
    for steps in series:
        applied, restated = list[Repair](), messages
        for step in steps:
            if (changed := step(restated)) != restated:
                applied, restated = [*applied, step], changed
                if holds(restated):
                    return _with_fewest(messages, applied, holds)
    return messages


def _with_fewest(messages: Messages, steps: list[Repair], holds: Callable[[Messages], bool]) -> Messages:
    def after(chosen: list[Repair]) -> Messages:
        return reduce(lambda restated, step: step(restated), chosen, messages)

    for step in reversed(steps[:-1]):
        if holds(after(fewer := [other for other in steps if other is not step])):
            steps = fewer
    return after(steps)


def _unclosed(text: str) -> str:
    before, found, after = text.rpartition(_CONTINUE.strip())
    if not found:
        raise PromptError("The model's chat template leaves out the last message's text, so it cannot be continued.")
    return before if after.startswith(" ") else before.rstrip()
