"""Ends a text at a stop string, without ever releasing a part of one."""

import re
from collections.abc import Mapping, Sequence

# Special tokens have no text, so lone surrogates stand in for them. No decoder ever produces one.
_STAND_INS = range(0xD800, 0xE000)
_STAND_IN = re.compile("[\ud800-\udfff]")


class StopScanner:
    def __init__(self, stops: Sequence[str], specials: Mapping[int, str] | None = None) -> None:
        """`specials` maps special tokens to their spellings. A stop string that spells one also matches that token."""
        spelled = {i: text for i, text in (specials or {}).items() if any(text in stop for stop in stops)}
        longest_first = sorted(spelled, key=lambda token: -len(spelled[token]))
        self.stand_ins = dict(zip(longest_first, map(chr, _STAND_INS), strict=False))
        self._stops = {stop: stop for stop in stops}  # each stop string, keyed by the text that matches it
        for stop in stops:
            text = stop
            for token, stand_in in self.stand_ins.items():
                text = text.replace(spelled[token], stand_in)
            self._stops[text] = stop
        self._held = ""
        self.found: str | None = None

    def push(self, text: str) -> str:
        """Returns the text that can no longer be part of a stop string. Pass a special token as its stand-in."""
        text = self._held + text
        if starts := [(start, stop) for match, stop in self._stops.items() if (start := text.find(match)) >= 0]:
            (start, self.found), self._held = min(starts), ""
            return self.without_stand_ins(text[:start])
        safe = min((partial_match_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return self.without_stand_ins(text[:safe])

    def flush(self) -> str:
        """Returns the text that was held back. Call it when the answer has ended without a stop string."""
        held, self._held = self._held, ""
        return self.without_stand_ins(held)

    def without_stand_ins(self, text: str) -> str:
        return _STAND_IN.sub("", text) if self.stand_ins else text


def partial_match_start(text: str, stop: str) -> int:
    """The index at which the longest suffix of `text` that could grow into `stop` begins."""
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))
