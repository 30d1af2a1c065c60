"""Reads text that arrives in pieces. A step is a generator, which pauses until it has enough text to decide."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from forecheck.text.stops import unfinished_start
from forecheck.text.structured.markup import BLANKS

Found = TypeVar("Found")
Step = Generator[None, None, Found]
Emit = Callable[[str], None]

_NO_BLANKS = str.maketrans("", "", BLANKS)


def without_blanks(text: str) -> str:
    return text.translate(_NO_BLANKS)


class Reader:
    def __init__(self, held: str = "", has_ended: bool = False) -> None:
        self.held, self.has_ended = held, has_ended

    def skip_blanks(self) -> Step[None]:
        while not (rest := self.held.lstrip(BLANKS)):
            self.held = ""
            yield
        self.held = rest

    def peek(self, marks: Sequence[str], after_blanks: bool = False) -> Step[str | None]:
        """The longest of `marks` that comes next."""
        while True:
            start = self.held.lstrip(BLANKS) if after_blanks else self.held
            if self.has_ended or not any(mark != start and mark.startswith(start) for mark in marks):
                return max(filter(start.startswith, marks), key=len, default=None)
            yield

    def comes_next(self, mark: str) -> Step[bool]:
        """Whether the text goes on with `mark`, once its blanks are left out."""
        while mark.startswith(packed := without_blanks(self.held)) and packed != mark and not self.has_ended:
            yield
        return packed.startswith(mark)

    def advance(self, count: int) -> str:
        taken, self.held = self.held[:count], self.held[count:]
        return taken

    def pass_over(self, mark: str) -> None:
        self.held = self.held.partition(mark)[2]

    def take(self, pattern: re.Pattern[str]) -> Step[re.Match[str]]:
        """The pattern must not match less than it would with more text."""
        while not (found := pattern.match(self.held)):
            yield
        self.held = self.held[found.end() :]
        return found

    def until(self, marks: Sequence[str], emit: Emit, blanks: str = "") -> Step[str]:
        """Emits the text before the first of `marks`, but for the `blanks` at its end. Those and the mark stay."""
        while not (places := [(self.held.find(mark), mark) for mark in marks if mark in self.held]):
            sure = self.held
            if marks and not self.has_ended:
                sure = sure[: min(unfinished_start(sure, mark) for mark in marks)].rstrip(blanks)
            self.held = self.held[len(sure) :]
            emit(sure)
            yield
        place, mark = min(places)
        emit(self.advance(len(self.held[:place].rstrip(blanks))))
        return mark
