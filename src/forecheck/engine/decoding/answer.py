"""Turns generated tokens into text, reasoning and tool calls, and decides where the answer ends."""

from collections.abc import Collection

from forecheck.engine.decoding.thinking_budget import ThinkingBudget
from forecheck.engine.results import FinishReason
from forecheck.text.detokenizer import Detokenizer
from forecheck.text.stops import StopScanner
from forecheck.text.structured.parser import AnswerParser, ParsedDelta
from forecheck.text.structured.settings import StructureOptions
from forecheck.text.structured.validation import check_answer


class Answer:
    """One request's output. It takes one token at a time, so stops and limits cannot depend on speculation."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        parser: AnswerParser,
        stops: StopScanner,
        end_tokens: Collection[int],
        limit: int,
        structure: StructureOptions,
        thinking_budget: ThinkingBudget | None,
    ) -> None:
        self._detokenizer = detokenizer
        self._parser = parser
        self._stops = stops
        self._end_tokens = end_tokens
        self._structure = structure
        self._thinking_budget = thinking_budget
        # The text so far, kept to validate it against `json_schema`. None without a schema, or after a tool call.
        self._json_pieces: list[str] | None = None if structure.json_schema is None else []
        self.length = 0
        self.limit = limit
        self.finish_reason: FinishReason | None = None

    @property
    def stop_reason(self) -> str | None:
        return self._stops.found

    def forced_token(self) -> int | None:
        """The token that must come next to close the thinking, once the thinking budget is spent."""
        if not (self._thinking_budget and self._thinking_budget.is_spent and self._parser.is_thinking):
            return None
        return self._thinking_budget.closing_token(self._detokenizer.is_inside_character)

    def push(self, token: int, is_complete: bool) -> ParsedDelta:
        """Adds a token, and returns the output that it releases. `is_complete` says that a grammar allows no more.

        Raises OptionError if the token ends an answer that breaks its schema.
        """
        self.length += 1
        if self._thinking_budget and self._parser.is_thinking:
            self._thinking_budget.count(token)
        is_end = token in self._end_tokens
        is_last = is_end or is_complete or self.length == self.limit
        text = "" if is_end else self._detokenizer.push(token)
        piece = self._parser.push(text + self._stops.stand_ins.get(token, ""), is_last)
        # Stop strings see the content alone, so they never cut a call or the thinking.
        piece.text, piece.reasoning = self._stops.push(piece.text), self._stops.without_stand_ins(piece.reasoning)
        if self._stops.found:
            piece.tool_calls.clear()
        if is_last or self._stops.found:
            self.finish_reason = "stop" if is_end or is_complete or self._stops.found else "length"
        if is_last or piece.tool_calls:
            piece.text += self._stops.flush()
        self._validate_json(piece, is_whole=is_end or is_complete)
        return piece

    def _validate_json(self, piece: ParsedDelta, is_whole: bool) -> None:
        if piece.tool_calls:
            self._json_pieces = None
        if self._json_pieces is not None:
            self._json_pieces.append(piece.text)
            if is_whole and not self._stops.found:
                check_answer(self._structure, "".join(self._json_pieces))
