"""Reads text that arrives in pieces. A `Step` is a generator that pauses until it has enough text to decide."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from forecheck.text.stops import partial_match_start
from forecheck.text.structured.markup import WHITESPACE

Found = TypeVar("Found")
Step = Generator[None, None, Found]
Emit = Callable[[str], None]

_NO_BLANKS = str.maketrans("", "", WHITESPACE)


def without_whitespace(text: str) -> str:
    return text.translate(_NO_BLANKS)


class StreamReader:
    def __init__(self, buffer: str = "", has_ended: bool = False) -> None:
        self.buffer, self.has_ended = buffer, has_ended

    def skip_whitespace(self) -> Step[None]:
        while not (rest := self.buffer.lstrip(WHITESPACE)):
            self.buffer = ""
            yield
        self.buffer = rest

    def peek(self, marks: Sequence[str], after_whitespace: bool = False) -> Step[str | None]:
        """Returns the longest of `marks` that comes next, without consuming it."""
        while True:
            start = self.buffer.lstrip(WHITESPACE) if after_whitespace else self.buffer
            if self.has_ended or not any(mark != start and mark.startswith(start) for mark in marks):
                return max(filter(start.startswith, marks), key=len, default=None)
            yield

    def comes_next(self, mark: str) -> Step[bool]:
        """Whether the text goes on with `mark`, if the text's whitespace is ignored."""
        while mark.startswith(packed := without_whitespace(self.buffer)) and packed != mark and not self.has_ended:
            yield
        return packed.startswith(mark)

    def advance(self, count: int) -> str:
        taken, self.buffer = self.buffer[:count], self.buffer[count:]
        return taken

    def skip_past(self, mark: str) -> None:
        self.buffer = self.buffer.partition(mark)[2]

    def take(self, pattern: re.Pattern[str]) -> Step[re.Match[str]]:
        """Consumes a match of `pattern`, which must not match less than it would with more text."""
        while not (found := pattern.match(self.buffer)):
            yield
        self.buffer = self.buffer[found.end() :]
        return found

    def until(self, marks: Sequence[str], emit: Emit, blanks: str = "") -> Step[str]:
        """Emits the text before the first of `marks`, and returns that mark. It and `blanks` before it stay unread."""
        while not (positions := [(self.buffer.find(mark), mark) for mark in marks if mark in self.buffer]):
            safe = self.buffer
            if marks and not self.has_ended:
                safe = safe[: min(partial_match_start(safe, mark) for mark in marks)].rstrip(blanks)
            self.buffer = self.buffer[len(safe) :]
            emit(safe)
            yield
        position, mark = min(positions)
        emit(self.advance(len(self.buffer[:position].rstrip(blanks))))
        return mark
