"""Turns generated tokens into text, reasoning and tool calls, and decides where the answer ends."""

from collections.abc import Collection
from dataclasses import dataclass, field

from forecheck.engine.decoding.thinking_budget import ThinkingBudget
from forecheck.engine.results import FinishReason
from forecheck.text.detokenizer import Detokenizer
from forecheck.text.stops import StopScanner
from forecheck.text.structured.parser import AnswerParser, ParsedDelta
from forecheck.text.structured.settings import StructureOptions
from forecheck.text.structured.validation import check_answer


@dataclass
class Answer:
    """One request's output. It takes one token at a time, so stops and limits cannot depend on speculation."""

    detokenizer: Detokenizer
    parser: AnswerParser
    stops: StopScanner
    end_tokens: Collection[int]
    limit: int
    structure: StructureOptions
    thinking_budget: ThinkingBudget | None
    length: int = 0
    finish_reason: FinishReason | None = None
    # The text so far, kept to validate it against `json_schema`. None without a schema, or after a tool call.
    _json_pieces: list[str] | None = field(default_factory=list)

    def forced_token(self) -> int | None:
        """The token that must come next to close the thinking, once the thinking budget is spent."""
        if not (self.thinking_budget and self.thinking_budget.is_spent and self.parser.is_thinking):
            return None
        return self.thinking_budget.closing_token(self.detokenizer.is_inside_character)

    def push(self, token: int, is_complete: bool) -> ParsedDelta:
        """Adds a token, and returns the output that it releases. `is_complete` says that a grammar allows no more.

        Raises OptionError if the token ends an answer that breaks its schema.
        """
        self.length += 1
        if self.thinking_budget and self.parser.is_thinking:
            self.thinking_budget.count(token)
        is_end = token in self.end_tokens
        is_last = is_end or is_complete or self.length == self.limit
        text = "" if is_end else self.detokenizer.push(token)
        piece = self.parser.push(text + self.stops.stand_ins.get(token, ""), is_last)
        # Stop strings see the content alone, so they never cut a call or the thinking.
        piece.text, piece.reasoning = self.stops.push(piece.text), self.stops.without_stand_ins(piece.reasoning)
        if self.stops.found:
            piece.tool_calls.clear()
        if is_last or self.stops.found:
            self.finish_reason = "stop" if is_end or is_complete or self.stops.found else "length"
        if is_last or piece.tool_calls:
            piece.text += self.stops.flush()
        self._validate_json(piece, is_whole=is_end or is_complete)
        return piece

    def _validate_json(self, piece: ParsedDelta, is_whole: bool) -> None:
        if piece.tool_calls or self.structure.json_schema is None:
            self._json_pieces = None
        if self._json_pieces is not None:
            self._json_pieces.append(piece.text)
            if is_whole and not self.stops.found:
                check_answer(self.structure, "".join(self._json_pieces))
