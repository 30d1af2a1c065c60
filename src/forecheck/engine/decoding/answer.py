"""Follows an answer's text, and decides where it ends."""

from collections.abc import Collection

from forecheck.engine.results import FinishReason
from forecheck.text.detokenizer import Detokenizer
from forecheck.text.stops import StopScanner
from forecheck.text.structured.parser import AnswerParser, Piece


class Answer:
    """It takes one token at a time, so it cannot tell how many of them a pass produced."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        parser: AnswerParser,
        stops: StopScanner,
        end_tokens: Collection[int],
        limit: int,
    ) -> None:
        self._detokenizer = detokenizer
        self._parser = parser
        self._stops = stops
        self._end_tokens = end_tokens
        self.length = 0
        self.limit = limit
        self.finish_reason: FinishReason | None = None

    @property
    def stop_reason(self) -> str | None:
        return self._stops.found

    def push(self, token: int, is_complete: bool) -> Piece:
        """What this token releases. `is_complete` says that a grammar allows no more."""
        self.length += 1
        is_end = token in self._end_tokens
        is_last = is_end or is_complete or self.length == self.limit
        piece = self._parser.push("" if is_end else self._detokenizer.push(token), is_last)
        # Stop strings see the content alone, so they never cut a call or the thinking.
        piece.text = self._stops.push(piece.text)
        if self._stops.found:
            piece.tool_calls.clear()
        if is_last or self._stops.found:
            self.finish_reason = "stop" if is_end or is_complete or self._stops.found else "length"
        if is_last or piece.tool_calls:
            piece.text += self._stops.flush()
        return piece
