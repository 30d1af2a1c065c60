"""Follows an answer's text, and decides where it ends."""

from collections.abc import Collection

from forecheck.engine.decoding.thinking_budget import ThinkingBudget
from forecheck.engine.results import FinishReason
from forecheck.text.detokenizer import Detokenizer
from forecheck.text.stops import StopScanner
from forecheck.text.structured.parser import AnswerParser, Piece
from forecheck.text.structured.settings import Structure
from forecheck.text.structured.validation import check_answer


class Answer:
    """It takes one token at a time, so it cannot tell how many of them a pass produced."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        parser: AnswerParser,
        stops: StopScanner,
        end_tokens: Collection[int],
        limit: int,
        structure: Structure,
        budget: ThinkingBudget | None,
    ) -> None:
        self._detokenizer = detokenizer
        self._parser = parser
        self._stops = stops
        self._end_tokens = end_tokens
        self._structure = structure
        self._budget = budget
        # The pieces of an answer under `json_schema`, unless it is made of calls.
        self._value: list[str] | None = None if structure.json_schema is None else []
        self.length = 0
        self.limit = limit
        self.finish_reason: FinishReason | None = None

    @property
    def stop_reason(self) -> str | None:
        return self._stops.found

    def dictated_token(self) -> int | None:
        """The token that must come next, if a thought has used up its budget."""
        if not (self._budget and self._budget.is_spent and self._parser.is_thinking):
            return None
        return self._budget.closing_token(self._detokenizer.is_inside_character)

    def push(self, token: int, is_complete: bool) -> Piece:
        """What this token releases. `is_complete` says that a grammar allows no more.

        Raises OptionError if the token ends an answer that breaks its schema.
        """
        self.length += 1
        if self._budget and self._parser.is_thinking:
            self._budget.count(token)
        is_end = token in self._end_tokens
        is_last = is_end or is_complete or self.length == self.limit
        text = "" if is_end else self._detokenizer.push(token)
        piece = self._parser.push(text + self._stops.stand_ins.get(token, ""), is_last)
        # Stop strings see the content alone, so they never cut a call or the thinking.
        piece.text, piece.reasoning = self._stops.push(piece.text), self._stops.visible(piece.reasoning)
        if self._stops.found:
            piece.tool_calls.clear()
        if is_last or self._stops.found:
            self.finish_reason = "stop" if is_end or is_complete or self._stops.found else "length"
        if is_last or piece.tool_calls:
            piece.text += self._stops.flush()
        self._check_value(piece, is_whole=is_end or is_complete)
        return piece

    def _check_value(self, piece: Piece, is_whole: bool) -> None:
        if piece.tool_calls:
            self._value = None
        if self._value is not None:
            self._value.append(piece.text)
            if is_whole and not self._stops.found:
                check_answer(self._structure, "".join(self._value))
