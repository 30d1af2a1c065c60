"""Holds a tree of guesses to what an answer can be."""

from collections.abc import Collection

from forecheck.drafting.draft_token import DraftToken
from forecheck.text.structured.constraint import Constraint


class TreeConstraint:
    """What a grammar forces is a free guess, and what it forbids gets no row. Nothing follows an end token."""

    def __init__(self, constraint: Constraint | None, end_tokens: Collection[int]) -> None:
        self._constraint = constraint
        self._end_tokens = end_tokens
        self.has_grammar = constraint is not None

    def is_last(self, guess: DraftToken) -> bool:
        return guess.grammar_state == "none" or guess.token in self._end_tokens

    def forced_after(self, node: DraftToken) -> list[int] | None:
        """The tokens that the grammar forces after a node, or None if nothing may be drafted there."""
        # A failure costs a restart, so once there has been one, the grammar is asked only about the answer itself.
        return self._constraint.forced(node.tokens()) if self._constraint and not self._constraint.failure else None

    def admits(self, parent: DraftToken, token: int) -> bool:
        """Whether a token that is not yet a child of `parent` may become one."""
        if not self._constraint:
            return not self.is_last(parent)
        return parent.grammar_state == "free" and self._constraint.admits(parent.tokens(), token)
