"""Sorts an answer's text into thinking, content and tool calls, with the same result wherever the text is split."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from forecheck.text.stops import unfinished_start
from forecheck.text.structured.markup import (
    ANY_BLANKS,
    BLANKS,
    END_THINK,
    PYTHON_TAG,
    THINK,
    Dialect,
    call_heads,
    head_pattern,
)
from forecheck.text.structured.settings import Structure

_WITHOUT_BLANKS = str.maketrans("", "", BLANKS)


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
    """A state is a method that takes what it can of the held text, and names its successor once it is done.

    The blanks around thinking and calls are markup. A call that has begun is well formed, as the grammar sees to that.
    """

    def __init__(self, structure: Structure, dialect: Dialect) -> None:
        names = [function.name for function in structure.functions]
        self._dialect = dialect
        self._head = re.compile(head_pattern(names) + ANY_BLANKS + r"(?=\{)") if names else None
        self._openings = [dialect.calls.tag or PYTHON_TAG] if names else []
        self._bare_heads = [] if dialect.calls.tag else ["".join(head) for name in names for head in call_heads(name)]
        # Inside a JSON value, a tag is a string's text.
        self._tag_in_text = dialect.calls.tag if names and structure.json_schema is None else ""
        first = {"never": self._body_start, "open": self._thought_start}
        self._state: Callable[[], object] = first.get(dialect.thinking, self._answer_start)
        self._held, self._piece, self._has_ended = "", Piece(), False
        self._calls = 0
        self._depth, self._in_string, self._is_escaped = 0, False, False

    def push(self, text: str, is_last: bool = False) -> Piece:
        self._held, self._piece, self._has_ended = self._held + text, Piece(), is_last
        while callable(successor := self._state()):
            self._state = successor
        return self._piece

    def _answer_start(self) -> object:
        start = self._held.lstrip(BLANKS) if self._dialect.thinking == "optional" else self._held
        if start.startswith(THINK):
            self._held = start.removeprefix(THINK)
            return self._thought_start
        return None if THINK.startswith(start) and not self._has_ended else self._body_start

    def _thought_start(self) -> object:
        return self._skip_blanks() and self._thought

    def _thought(self) -> object:
        self._piece.reasoning, is_done = self._take_until(END_THINK)
        return is_done and self._thought_end

    def _thought_end(self) -> object:
        return self._skip_blanks() and self._body_start

    def _body_start(self) -> object:
        if self._head is None:
            return self._content
        start = self._held.lstrip(BLANKS)
        if start.startswith(tuple(self._openings)) or (self._bare_heads and self._head.match(start)):
            return self._call_head
        packed = start.translate(_WITHOUT_BLANKS)
        may_be_call = any(opening.startswith(packed) for opening in self._openings + self._bare_heads)
        return None if may_be_call and not self._has_ended else self._content

    def _content(self) -> object:
        if not self._tag_in_text:
            self._piece.text, self._held = self._held, ""
            return None
        self._piece.text, is_done = self._take_until(self._tag_in_text)
        return is_done and self._call_head

    def _call_head(self) -> object:
        """Also passes over the end of the call before."""
        assert self._head
        if not (head := self._head.search(self._held)):
            return None
        self._held = self._held[head.end() :]
        self._piece.tool_calls.append(ToolCallPart(self._calls, head[1], self._take_arguments()))
        self._calls += 1
        return self._arguments if self._depth else self._call_head

    def _arguments(self) -> object:
        if arguments := self._take_arguments():
            self._piece.tool_calls.append(ToolCallPart(self._calls - 1, None, arguments))
        return not self._depth and self._call_head

    def _skip_blanks(self) -> bool:
        """Whether anything follows them."""
        self._held = self._held.lstrip(BLANKS)
        return bool(self._held)

    def _take_until(self, tag: str) -> tuple[str, bool]:
        """The text that is surely before the tag and its blanks, and whether the tag has come."""
        before, found, after = self._held.partition(tag)
        if found:
            self._held = after
            return before.rstrip(BLANKS), True
        sure = before if self._has_ended else before[: unfinished_start(before, tag)].rstrip(BLANKS)
        self._held = before[len(sure) :]
        return sure, False

    def _take_arguments(self) -> str:
        """The held text, up to the brace that closes the object."""
        text, end = self._held, len(self._held)
        for index, character in enumerate(text):
            if self._is_escaped:
                self._is_escaped = False
            elif self._in_string:
                self._is_escaped, self._in_string = character == "\\", character != '"'
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    end = index + 1
                    break
        self._held = text[end:]
        return text[:end]
