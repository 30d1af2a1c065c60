"""Forces the closing tag of a model's thinking once the thinking has used up its budget of tokens."""

from collections.abc import Sequence

# The most tokens that it can take to finish a UTF-8 character.
_CHARACTER_TOKENS = 3


class ThinkingBudget:
    """Sees one generated token at a time, so the tokens that it forces cannot depend on speculation."""

    def __init__(self, budget: int, closing: Sequence[int]) -> None:
        self._left = budget
        self._closing = closing
        self._matched = 0  # how many tokens of the closing tag have been generated

    @property
    def is_spent(self) -> bool:
        return self._left <= 0

    def count(self, token: int) -> None:
        """Counts a token that was generated inside the thinking."""
        self._left -= 1
        self._matched = self._matched + 1 if token == self._closing[self._matched] else int(token == self._closing[0])
        self._matched %= len(self._closing)

    def closing_token(self, is_inside_character: bool) -> int | None:
        """The closing tag's next token, once the budget is spent. None while a character must be finished first."""
        return None if is_inside_character and self._left > -_CHARACTER_TOKENS else self._closing[self._matched]
