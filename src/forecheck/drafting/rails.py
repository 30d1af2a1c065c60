"""Holds a tree of guesses to a grammar."""

from forecheck.drafting.tree import Guess
from forecheck.text.structured.constraint import Constraint


class Rails:
    """What the grammar forces is a free guess, and what it forbids gets no row. Without one, they do nothing."""

    def __init__(self, constraint: Constraint | None = None) -> None:
        self._constraint = constraint

    def lay(self, guess: Guess, depth: int) -> list[Guess]:
        """Adds the tokens that must follow a new guess, down to `depth`, and returns them."""
        if not (constraint := self._constraint) or guess.sequel != "unasked" or guess.depth >= depth:
            return []
        # A failure costs a restart, so once there has been one, the grammar is asked only about the answer itself.
        run = None if constraint.failure else constraint.forced(guess.tokens())
        guess.sequel = "none" if run is None else "free"
        laid = [guess]
        for token in (run or [])[: depth - guess.depth]:
            laid[-1].sequel = "forced"
            laid.append(laid[-1].child(token, "grammar"))
        return laid[1:] + self.lay(laid[-1], depth)

    def admits(self, parent: Guess, token: int) -> bool:
        """Whether a token that is not yet a child of `parent` may become one."""
        return not self._constraint or (parent.sequel == "free" and self._constraint.admits(parent.tokens(), token))
