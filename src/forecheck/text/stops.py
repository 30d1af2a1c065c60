"""Ends a text at a stop string, without ever releasing a part of one."""

import re
from collections.abc import Mapping, Sequence

# No decoder gives a lone surrogate, so those can stand for special tokens, which have no text.
_STAND_INS = range(0xD800, 0xE000)
_STAND_IN = re.compile("[\ud800-\udfff]")


class StopScanner:
    def __init__(self, stops: Sequence[str], specials: Mapping[int, str] | None = None) -> None:
        """`specials` has the spellings of special tokens. A stop that spells one also matches that token."""
        spelled = {i: text for i, text in (specials or {}).items() if any(text in stop for stop in stops)}
        longest_first = sorted(spelled, key=lambda token: -len(spelled[token]))
        self.stand_ins = dict(zip(longest_first, map(chr, _STAND_INS), strict=False))
        self._stops = {stop: stop for stop in stops}  # by the text that matches them
        for stop in stops:
            text = stop
            for token, stand_in in self.stand_ins.items():
                text = text.replace(spelled[token], stand_in)
            self._stops[text] = stop
        self._held = ""
        self.found: str | None = None

    def push(self, text: str) -> str:
        """The text that can no longer turn out to be part of a stop string. A special token comes as its stand-in."""
        text = self._held + text
        if starts := [(start, stop) for match, stop in self._stops.items() if (start := text.find(match)) >= 0]:
            (start, self.found), self._held = min(starts), ""
            return self.visible(text[:start])
        safe = min((unfinished_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return self.visible(text[:safe])

    def flush(self) -> str:
        """What was held back, once the text has ended for another reason."""
        held, self._held = self._held, ""
        return self.visible(held)

    def visible(self, text: str) -> str:
        return _STAND_IN.sub("", text) if self.stand_ins else text


def unfinished_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that could grow into `stop` begins."""
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))
