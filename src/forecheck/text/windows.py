"""Tokenises a long text in overlapping windows, and gives the ids that the whole text would have.

The tokenizer takes up to 500 bytes of memory for each byte that it is given, so it never sees more than a window.
Two windows are joined by tokenising their overlap a third time, alone. The overlap ends as the first window does,
and begins as the second does. A token that lies in both of those matches depends on neither cut, so the windows are
joined there. That holds inside a word too for BPE, where a sequence is right if each pair of neighbours is.
Where there is no such token, the first window grows.
"""

import re
from collections.abc import Iterator
from functools import lru_cache, partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer, models

from forecheck import machine
from forecheck.errors import PromptError

WINDOW_CHARACTERS = 1 << 15
_OVERLAP_CHARACTERS = 1 << 11
# No token is longer than this, in characters.
_LONGEST_TOKEN = 256
_MEMORY_PER_BYTE = 500
_BLANKS = re.compile(r"\s*")


class Progress(NamedTuple):
    ids: list[int]  # the next ones of the text
    at_least_more: int  # how many tokens are known to follow them


class _Tokens(NamedTuple):
    marks: NDArray[np.int64]  # twice each token's id, plus 1 if it begins a word
    offsets: NDArray[np.int64]  # where each begins. Tokenizers trim and shift these, so they serve only as hints.


def encode_in_windows(tokenizer: Tokenizer, text: str) -> Iterator[Progress]:
    """Without the special tokens that the tokenizer would add."""
    if len(text) <= WINDOW_CHARACTERS:
        yield Progress(_encode(tokenizer, text).ids, 0)
        return
    windows = _Windows(tokenizer, text)
    start, end, done = 0, WINDOW_CHARACTERS, 0  # `done` counts the window's tokens that have been given
    marks = windows.tokens(start, end).marks
    while end < len(text):
        if joint := windows.joint(start, end, done):
            start, stop, next_done = joint
            yield Progress((marks[done:stop] >> 1).tolist(), 0)
            end, done = start + WINDOW_CHARACTERS, next_done
        else:
            yield Progress([], max(0, len(marks) - done - 4 * _OVERLAP_CHARACTERS))
            end += end - start
            _require_memory(text[start:end])
        marks = windows.tokens(start, end).marks
    yield Progress((marks[done:] >> 1).tolist(), 0)


class _Windows:
    def __init__(self, tokenizer: Tokenizer, text: str) -> None:
        self._text = text
        self._joins_inside_words = isinstance(tokenizer.model, models.BPE)
        # The windows of a run of one character are all alike, so such a run is tokenised only once.
        self._tokenise = lru_cache(16)(partial(_tokenise, tokenizer))
        self._blank, self._outline = range(0), list[int]()

    def tokens(self, start: int, end: int) -> _Tokens:
        return self._tokenise(self._before(start) + self._text[start:end] + self._after(end))

    def joint(self, start: int, end: int, done: int) -> tuple[int, int, int] | None:
        """Where the next window starts, and the index of one token in this window and in that one."""
        first = self.tokens(start, end)
        for next_start in self._next_starts(start, end):
            overlap = self.tokens(next_start, end)
            low = len(overlap.marks) - _common_length(first.marks[done:][::-1], overlap.marks[::-1])
            middle = len(self._before(next_start)) + _OVERLAP_CHARACTERS // 2
            if low < len(overlap.marks) and (low == 0 or overlap.offsets[low - 1] <= middle):
                second = self.tokens(next_start, next_start + WINDOW_CHARACTERS)
                shared = np.arange(low, _common_length(overlap.marks, second.marks))
                if not self._joins_inside_words:
                    shared = shared[overlap.marks[shared] & 1 == 1]
                if not len(shared):
                    return None
                return next_start, len(first.marks) - len(overlap.marks) + int(shared[0]), int(shared[0])
        return None

    def _next_starts(self, start: int, end: int) -> Iterator[int]:
        """A run of spaces or digits is grouped from its start, so the next window must begin in step with the groups.

        The start of a token usually is. But what is put in front of a window may shift its groups, and then the start
        moves by as much. The last resort is to try each place nearby.
        """
        latest = end - _OVERLAP_CHARACTERS
        yield (best := self._token_start(start, end, latest))
        shifted = self._token_start(best, end, latest + _OVERLAP_CHARACTERS // 4)
        yield best - (shifted - self._token_start(start, end, shifted))
        yield from (best + step for step in sorted(range(-_LONGEST_TOKEN // 2, _LONGEST_TOKEN // 2), key=abs))

    def _token_start(self, start: int, end: int, latest: int) -> int:
        """Where in the text the last of a window's tokens begins that does so by `latest`."""
        places = self.tokens(start, end).offsets + (start - len(self._before(start)))
        return int(places[places <= latest].max(initial=latest - _LONGEST_TOKEN))

    def _before(self, start: int) -> str:
        """If a window starts in a long run of blanks, the outline of that run up to there."""
        return "".join(self._text[place] for place in self._outline_at(start) if place < start)

    def _after(self, end: int) -> str:
        places = self._outline_at(end - _OVERLAP_CHARACTERS // 4)
        return "".join(self._text[place] for place in places if place >= end)

    def _outline_at(self, place: int) -> list[int]:
        """The places that decide how a long run of blanks is split, if one goes on from `place`.

        Those are the text on both sides, where a special token may swallow the run, and the first and last blank
        of each kind, since pre-tokenizers look ahead for a line break however far away it is.
        """
        text, step = self._text, _OVERLAP_CHARACTERS // 4
        if not text[place : place + step].isspace():
            return []
        if place not in self._blank:
            start, blanks = place, _BLANKS.match(text, place)
            assert blanks
            while start and text[start - 1].isspace():
                block = text[max(0, start - step) : start]
                start -= len(block) - len(block.rstrip())
            self._blank, end = range(start, blanks.end()), blanks.end()
            inside = {find(kind, start, end) for kind in set(text[start:end]) for find in (text.find, text.rfind)}
            before, after = range(start)[-_LONGEST_TOKEN:], range(end, len(text))[:_LONGEST_TOKEN]
            self._outline = [*before, *sorted(inside), *after]
        return self._outline


def _require_memory(window: str) -> None:
    """The tokenizer aborts the process if an allocation fails."""
    if len(window.encode()) * _MEMORY_PER_BYTE > min(machine.mappable_memory(), machine.available_memory()):
        raise PromptError(
            f"The text has a word of over {len(window) // 2:,} characters that this model's tokenizer can only take "
            "whole, and there is not enough memory for that."
        )


def _encode(tokenizer: Tokenizer, text: str) -> Encoding:
    # Only the call for batches releases the GIL, and so lets other requests run meanwhile.
    return tokenizer.encode_batch([text], add_special_tokens=False)[0]


def _tokenise(tokenizer: Tokenizer, text: str) -> _Tokens:
    encoding = _encode(tokenizer, text)
    begins_word = np.diff(np.array(encoding.word_ids, np.int64), prepend=-1) != 0
    offsets = np.fromiter(map(itemgetter(0), encoding.offsets), np.int64)
    return _Tokens(2 * np.array(encoding.ids, np.int64) + begins_word, offsets)


def _common_length(one: NDArray[np.int64], other: NDArray[np.int64]) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())
