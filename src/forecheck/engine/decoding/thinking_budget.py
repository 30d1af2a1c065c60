"""Closes a thought that has used up its budget."""

from collections.abc import Sequence

# The most tokens that can be needed to finish a character.
_CHARACTER_TOKENS = 3


class ThinkingBudget:
    """The budget sees one written token at a time, so what it dictates cannot depend on speculation."""

    def __init__(self, budget: int, closing: Sequence[int]) -> None:
        self._left = budget
        self._closing = closing
        self._written = 0  # how many tokens of the closing the thought ends with

    @property
    def is_spent(self) -> bool:
        return self._left <= 0

    def count(self, token: int) -> None:
        """Counts a token that is written inside a thought."""
        self._left -= 1
        self._written = self._written + 1 if token == self._closing[self._written] else int(token == self._closing[0])
        self._written %= len(self._closing)

    def closing_token(self, is_inside_character: bool) -> int | None:
        """The next token of the closing, once the budget is spent. None while a character must be finished first."""
        return None if is_inside_character and self._left > -_CHARACTER_TOKENS else self._closing[self._written]
