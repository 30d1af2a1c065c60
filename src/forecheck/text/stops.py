"""Ends a text at a stop string, without ever releasing a part of one."""

from collections.abc import Sequence


class StopScanner:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def push(self, text: str) -> str:
        """The text that can no longer turn out to be part of a stop string."""
        text = self._held + text
        if starts := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            (start, self.found), self._held = min(starts), ""
            return text[:start]
        safe = min((unfinished_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back, once the text has ended for another reason."""
        held, self._held = self._held, ""
        return held


def unfinished_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that could grow into `stop` begins."""
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))
