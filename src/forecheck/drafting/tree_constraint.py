"""Keeps a draft tree to the tokens that the answer may contain."""

from collections.abc import Collection

from forecheck.drafting.draft_token import DraftToken
from forecheck.text.structured.constraint import GrammarConstraint


class TreeConstraint:
    """A grammar's forced tokens are drafted for free, its forbidden ones never. No draft follows an end token."""

    def __init__(self, grammar: GrammarConstraint | None, end_tokens: Collection[int]) -> None:
        self._grammar = grammar
        self._end_tokens = end_tokens
        self.has_grammar = grammar is not None

    def is_last(self, node: DraftToken) -> bool:
        return node.grammar_state == "none" or node.token in self._end_tokens

    def forced_after(self, node: DraftToken) -> list[int] | None:
        """The tokens that the grammar forces after a node, or None if nothing may be drafted there."""
        # A failure restarts the grammar's matcher, so after the first one no draft token is put to the grammar.
        return (
            self._grammar.forced_tokens(node.branch_tokens()) if self._grammar and not self._grammar.failure else None
        )

    def admits(self, parent: DraftToken, token: int) -> bool:
        """Whether a token that is not yet a child of `parent` may become one."""
        if not self._grammar:
            return not self.is_last(parent)
        return parent.grammar_state == "free" and self._grammar.admits(parent.branch_tokens(), token)
