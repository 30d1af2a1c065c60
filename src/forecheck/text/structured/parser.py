"""Splits a streamed answer into reasoning, content and tool calls, with the same result however it is chunked."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from forecheck.text.structured.argument_parser import read_arguments
from forecheck.text.structured.call_triggers import PROSE, UNDECIDED, CallTrigger, triggers_in_text, triggers_in_thought
from forecheck.text.structured.integer_arguments import IntegerRewriter
from forecheck.text.structured.keywords import Json
from forecheck.text.structured.loose_format import loose_format
from forecheck.text.structured.markdown_code import open_tail
from forecheck.text.structured.markup import (
    ANY_WHITESPACE,
    LLAMA,
    PADDING,
    PYTHON_TAG,
    WHITESPACE,
    AnswerFormat,
    escape,
    fixed_prefix,
    llama_header_pattern,
    llama_headers,
    pattern_of,
    unmarked,
)
from forecheck.text.structured.reader import Emit, Step, StreamReader, without_whitespace
from forecheck.text.structured.settings import NAME_CHARACTER, StructureOptions


@dataclass(frozen=True)
class ToolCallPart:
    index: int  # the call's position within the answer
    name: str | None  # set in a call's first part only
    arguments: str  # a piece of JSON text


@dataclass
class ParsedDelta:
    """The content, reasoning and parts of calls that one `AnswerParser.push` released."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallPart] = field(default_factory=list)


class AnswerParser:
    """Parses one answer. Whitespace around reasoning and calls is dropped. After a call, only calls can follow."""

    def __init__(self, structure: StructureOptions, answer_format: AnswerFormat) -> None:
        self._answer_format, self._markup = answer_format, answer_format.markup
        self._parameters: Mapping[str, Json] = {each.name: each.parameters for each in structure.functions}
        self._has_value = structure.has_value
        self._triggers = triggers_in_text(self._markup, self._parameters) if self._parameters else []
        self._reader, self._piece = StreamReader(), ParsedDelta()
        self.is_thinking = answer_format.thinking == "open"
        self._steps = self._read_answer()

    def push(self, text: str, is_last: bool = False) -> ParsedDelta:
        self._reader.buffer += text
        self._reader.has_ended, self._piece = is_last, ParsedDelta()
        next(self._steps, None)
        return self._piece

    def _read_answer(self) -> Step[None]:
        reader, markup, thinking = self._reader, self._markup, self._answer_format.thinking
        continues_text = self._answer_format.continues_text
        if thinking == "open" and (yield from self._read_thought()):
            return (yield from self._read_calls())
        may_think = thinking in ("optional", "unexpected")
        while True:
            if may_think and (yield from reader.peek(markup.thought[:1], after_whitespace=thinking == "optional")):
                reader.skip_past(markup.thought[0])
                if (yield from self._read_thought()):
                    break
                may_think = bool(markup.text_openings)
                continue
            if not (continues_text and markup.text_openings):
                if self._parameters and (yield from self._starts_with_call()):
                    break
                if opening := (yield from reader.peek(markup.text_openings, after_whitespace=True)):
                    reader.skip_past(opening)
            if (yield from self._read_text()):
                break
            continues_text = False
        return (yield from self._read_calls())

    def _read_thought(self) -> Step[bool]:
        """Reads a reasoning block, and returns whether a call ended it."""
        reader, closing = self._reader, self._markup.thought[1]
        self.is_thinking = True
        yield from reader.skip_whitespace()
        triggers = triggers_in_thought(self._markup) if self._parameters else []
        is_call = yield from self._read_prose(self._emit_reasoning, triggers, closing)
        self.is_thinking = False
        if not is_call:
            yield from reader.skip_whitespace()
        return is_call

    def _read_text(self) -> Step[bool]:
        """Reads content, and returns whether a call ended it."""
        # Inside a value, a tag is a string's text.
        triggers, closing = [] if self._has_value else self._triggers, self._markup.text_closing
        return (yield from self._read_prose(self._emit_text, triggers, closing, self._answer_format.open_fence))

    def _read_prose(self, emit: Emit, triggers: list[CallTrigger], closing: str, fence: str = "") -> Step[bool]:
        """Emits text up to a call (True) or past `closing` (False). The text begins inside `fence`, if given."""
        reader, by_mark = self._reader, {trigger.mark: trigger for trigger in triggers}
        seen = [fence and fence + "\n"]  # the text since the last mark that stood outside code
        begins_line = True

        def emit_and_keep(text: str) -> None:
            seen.append(text)
            emit(text)

        marks = [*by_mark, *filter(None, [closing])]
        while (mark := (yield from reader.until(marks, emit_and_keep if triggers else emit, WHITESPACE))) != closing:
            blanks = reader.buffer.partition(mark)[0]
            text = "".join(seen)
            seen[:], begins_line = [open_tail(text)], begins_line or "\n" in text
            is_outside_code = by_mark[mark].may_follow(seen[0] + blanks, begins_line)
            if is_outside_code and (yield from self._begins_call(by_mark[mark], blanks + mark)):
                return True
            emit_and_keep(reader.advance(len(blanks + mark)))
            if is_outside_code:
                seen.clear()
                begins_line = False
        reader.skip_past(closing)
        return False

    def _begins_call(self, trigger: CallTrigger, marked: str) -> Step[bool]:
        """Whether a call follows the trigger. `marked` is the buffered text up to the end of the trigger's mark."""
        reader = self._reader
        if trigger.heads:
            return bool((yield from reader.peek([marked + head for head in trigger.heads])))
        while reader.buffer[len(marked) :] in UNDECIDED:
            if reader.has_ended:
                return False
            yield
        return not re.match(PROSE, reader.buffer[len(marked) :])

    def _starts_with_call(self) -> Step[bool]:
        """Whether a call comes first in the answer, or in its next part."""
        reader, form = self._reader, self._markup.calls
        if self._triggers and not self._has_value:
            return False  # Such a call is found as part of the text.
        marks = [PYTHON_TAG] if form == LLAMA else [each.mark for each in self._triggers if not each.heads]
        # With channels, only the name may tell a call's header from that of a text.
        marks = marks or [fixed_prefix(first + name) for first in form.prefixes for name in self._parameters]
        if (yield from reader.peek(marks, after_whitespace=True)):
            return True
        if form != LLAMA:
            return False
        heads = [head for name in self._parameters for head in llama_headers(name)]
        while not self._call_header().match(reader.buffer):
            packed = without_whitespace(reader.buffer)
            if reader.has_ended or not any(head.startswith(packed) for head in heads):
                return False
            yield
        return True

    def _read_calls(self) -> Step[None]:
        head = self._call_header()
        for index in itertools.count():
            name = (yield from self._reader.take(head))[1]
            self._piece.tool_calls.append(ToolCallPart(index, name, ""))
            emit = partial(self._emit_arguments, index, IntegerRewriter(self._parameters[name]))
            yield from read_arguments(self._reader, self._markup.calls, self._parameters[name], emit)
            head = self._call_header(is_first=False)

    def _call_header(self, is_first: bool = True) -> re.Pattern[str]:
        """A regex from the end of the text or of the last arguments to the next arguments. Group 1 is the name."""
        form = loose_format(self._markup.calls)
        if self._markup.calls == LLAMA:
            before = f"(?:{escape(PYTHON_TAG)})?" if is_first else rf"\}}{ANY_WHITESPACE};"
            parts = ["", before, llama_header_pattern(self._parameters), r"(?=\{)"]
            return re.compile(ANY_WHITESPACE.join(parts))
        if is_first:
            before = "|".join(map(pattern_of, [*form.prefixes, *(each.mark for each in self._triggers if each.heads)]))
        else:
            before = "(?!)" if form.joiner is None else pattern_of(form.joiner)
        names = "|".join(map(escape, sorted(self._parameters, key=len, reverse=True)))
        name_suffixes = "|".join(pattern_of(middle, r"(?:\1)") for middle in form.name_suffixes)
        # Where only whitespace may follow the name, only the next character shows that the name is complete.
        is_whole = f"(?=.)(?!{NAME_CHARACTER})" * (PADDING in form.name_suffixes)
        return re.compile(f"{ANY_WHITESPACE}(?:{before})({names}){is_whole}(?:{name_suffixes})", re.DOTALL)

    def _emit_reasoning(self, text: str) -> None:
        self._piece.reasoning += unmarked(text)

    def _emit_text(self, text: str) -> None:
        self._piece.text += unmarked(text)

    def _emit_arguments(self, index: int, numbers: IntegerRewriter, text: str) -> None:
        parts, text = self._piece.tool_calls, numbers.rewrite(unmarked(text))
        if parts and parts[-1].index == index:
            parts[-1] = replace(parts[-1], arguments=parts[-1].arguments + text)
        elif text:
            parts.append(ToolCallPart(index, None, text))
