"""Sorts an answer's text into thinking, content and tool calls, with the same result wherever the text is split."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from forecheck.text.structured.arguments import read_arguments
from forecheck.text.structured.loose_format import loose_format
from forecheck.text.structured.markdown_code import unsettled
from forecheck.text.structured.markup import (
    ANY_BLANKS,
    BLANKS,
    LLAMA,
    PADDING,
    PYTHON_TAG,
    Dialect,
    bare_head_pattern,
    bare_heads,
    escape,
    fixed_start,
    pattern_of,
    unmarked,
)
from forecheck.text.structured.openings import PROSE, UNDECIDED, Opening, openings_in_text, openings_in_thought
from forecheck.text.structured.reader import Emit, Reader, Step, without_blanks
from forecheck.text.structured.schemas import Json
from forecheck.text.structured.settings import NAME_CHARACTER, Structure
from forecheck.text.structured.whole_numbers import WholeNumbers


@dataclass(frozen=True)
class ToolCallPart:
    index: int  # of the call within the answer
    name: str | None  # in a call's first part only
    arguments: str  # a piece of JSON text


@dataclass
class Piece:
    """What some text released."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallPart] = field(default_factory=list)


class AnswerParser:
    """The blanks around thinking and calls are markup. Once a call has begun, the grammar allows only calls."""

    def __init__(self, structure: Structure, dialect: Dialect) -> None:
        self._dialect, self._markup = dialect, dialect.markup
        self._parameters: Mapping[str, Json] = {each.name: each.parameters for each in structure.functions}
        self._has_value = structure.has_value
        self._openings = openings_in_text(self._markup, self._parameters) if self._parameters else []
        self._reader, self._piece = Reader(), Piece()
        self.is_thinking = dialect.thinking == "open"
        self._steps = self._answer()

    def push(self, text: str, is_last: bool = False) -> Piece:
        self._reader.held += text
        self._reader.has_ended, self._piece = is_last, Piece()
        next(self._steps, None)
        return self._piece

    def _answer(self) -> Step[None]:
        reader, markup, thinking = self._reader, self._markup, self._dialect.thinking
        is_in_text = self._dialect.is_in_text
        if thinking == "open" and (yield from self._thought()):
            return (yield from self._calls())
        may_think = thinking in ("optional", "unexpected")
        while True:
            if may_think and (yield from reader.peek(markup.thought[:1], after_blanks=thinking == "optional")):
                reader.pass_over(markup.thought[0])
                if (yield from self._thought()):
                    break
                may_think = bool(markup.text_openings)
                continue
            if not (is_in_text and markup.text_openings):
                if self._parameters and (yield from self._is_call()):
                    break
                if opening := (yield from reader.peek(markup.text_openings, after_blanks=True)):
                    reader.pass_over(opening)
            if (yield from self._text()):
                break
            is_in_text = False
        return (yield from self._calls())

    def _thought(self) -> Step[bool]:
        """Whether a call ends the thought."""
        reader, closing = self._reader, self._markup.thought[1]
        self.is_thinking = True
        yield from reader.skip_blanks()
        openings = openings_in_thought(self._markup) if self._parameters else []
        is_call = yield from self._prose(self._think, openings, closing)
        self.is_thinking = False
        if not is_call:
            yield from reader.skip_blanks()
        return is_call

    def _text(self) -> Step[bool]:
        """Whether a call ends the text."""
        # Inside a value, a tag is a string's text.
        openings = [] if self._has_value else self._openings
        return (yield from self._prose(self._say, openings, self._markup.text_closing, self._dialect.open_fence))

    def _prose(self, emit: Emit, openings: list[Opening], closing: str, fence: str = "") -> Step[bool]:
        """Emits text up to a call, which gives True, or up to the `closing`, which it passes over.

        The text begins inside any `fence`.
        """
        reader, by_mark = self._reader, {opening.mark: opening for opening in openings}
        seen = [fence and fence + "\n"]  # since the last mark that stood outside code
        begins_line = True

        def emit_and_keep(text: str) -> None:
            seen.append(text)
            emit(text)

        marks = [*by_mark, *filter(None, [closing])]
        while (mark := (yield from reader.until(marks, emit_and_keep if openings else emit, BLANKS))) != closing:
            blanks = reader.held.partition(mark)[0]
            text = "".join(seen)
            seen[:], begins_line = [unsettled(text)], begins_line or "\n" in text
            is_outside_code = by_mark[mark].may_follow(seen[0] + blanks, begins_line)
            if is_outside_code and (yield from self._begins_call(by_mark[mark], blanks + mark)):
                return True
            emit_and_keep(reader.advance(len(blanks + mark)))
            if is_outside_code:
                seen.clear()
                begins_line = False
        reader.pass_over(closing)
        return False

    def _begins_call(self, opening: Opening, marked: str) -> Step[bool]:
        """`marked` is the held text up to the end of the opening's mark."""
        reader = self._reader
        if opening.heads:
            return bool((yield from reader.peek([marked + head for head in opening.heads])))
        while reader.held[len(marked) :] in UNDECIDED:
            if reader.has_ended:
                return False
            yield
        return not re.match(PROSE, reader.held[len(marked) :])

    def _is_call(self) -> Step[bool]:
        """Whether a call comes first in the answer, or in its next part."""
        reader, form = self._reader, self._markup.calls
        if self._openings and not self._has_value:
            return False  # Such a call is found as part of the text.
        marks = [PYTHON_TAG] if form == LLAMA else [each.mark for each in self._openings if not each.heads]
        # With channels, only the name may tell a call's header from that of a text.
        marks = marks or [fixed_start(first + name) for first in form.firsts for name in self._parameters]
        if (yield from reader.peek(marks, after_blanks=True)):
            return True
        if form != LLAMA:
            return False
        heads = [head for name in self._parameters for head in bare_heads(name)]
        while not self._head().match(reader.held):
            packed = without_blanks(reader.held)
            if reader.has_ended or not any(head.startswith(packed) for head in heads):
                return False
            yield
        return True

    def _calls(self) -> Step[None]:
        head = self._head()
        for index in itertools.count():
            name = (yield from self._reader.take(head))[1]
            self._piece.tool_calls.append(ToolCallPart(index, name, ""))
            form, emit = self._markup.calls, partial(self._add, index, WholeNumbers(self._parameters[name]))
            yield from read_arguments(self._reader, form, self._parameters[name], emit)
            head = self._head(is_first=False)

    def _head(self, is_first: bool = True) -> re.Pattern[str]:
        """All from the last call's arguments, or from the text, to the next arguments. Group 1 is the name."""
        form = loose_format(self._markup.calls)
        if self._markup.calls == LLAMA:
            before = f"(?:{escape(PYTHON_TAG)})?" if is_first else rf"\}}{ANY_BLANKS};"
            parts = ["", before, bare_head_pattern(self._parameters), r"(?=\{)"]
            return re.compile(ANY_BLANKS.join(parts))
        if is_first:
            before = "|".join(map(pattern_of, [*form.firsts, *(each.mark for each in self._openings if each.heads)]))
        else:
            before = "(?!)" if form.next is None else pattern_of(form.next)
        names = "|".join(map(escape, sorted(self._parameters, key=len, reverse=True)))
        middles = "|".join(pattern_of(middle, r"(?:\1)") for middle in form.middles)
        # Where only blanks may follow the name, only the next character shows that it is whole.
        is_whole = f"(?=.)(?!{NAME_CHARACTER})" * (PADDING in form.middles)
        return re.compile(f"{ANY_BLANKS}(?:{before})({names}){is_whole}(?:{middles})", re.DOTALL)

    def _think(self, text: str) -> None:
        self._piece.reasoning += unmarked(text)

    def _say(self, text: str) -> None:
        self._piece.text += unmarked(text)

    def _add(self, index: int, numbers: WholeNumbers, text: str) -> None:
        parts, text = self._piece.tool_calls, numbers.rewritten(unmarked(text))
        if parts and parts[-1].index == index:
            parts[-1] = replace(parts[-1], arguments=parts[-1].arguments + text)
        elif text:
            parts.append(ToolCallPart(index, None, text))
