"""Follows an answer's text, and decides where it ends."""

from collections.abc import Collection

from forecheck.engine.results import FinishReason
from forecheck.text.detokenizer import Detokenizer
from forecheck.text.stops import StopScanner


class Answer:
    """It takes one token at a time, so it cannot tell how many of them a pass produced."""

    def __init__(self, detokenizer: Detokenizer, stops: StopScanner, end_tokens: Collection[int], limit: int) -> None:
        self._detokenizer = detokenizer
        self._stops = stops
        self._end_tokens = end_tokens
        self.length = 0
        self.limit = limit
        self.finish_reason: FinishReason | None = None

    def push(self, token: int) -> str:
        """The text that this token releases."""
        self.length += 1
        is_end = token in self._end_tokens
        text = "" if is_end else self._stops.push(self._detokenizer.push(token))
        if is_end or self._stops.stopped:
            self.finish_reason = "stop"
        elif self.length == self.limit:
            self.finish_reason = "length"
        return text + self._stops.flush() if self.finish_reason else text
