"""The guesses for one pass."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from forecheck.sampling.rules import Draw
from forecheck.sampling.sampler import SamplingInput

Origin = Literal["target", "model", "lookup", "prediction", "drafter", "grammar"]


@dataclass(eq=False, slots=True)
class Guess:
    """A guessed token, or at the root the last certain one."""

    token: int
    origin: Origin = "target"
    path: tuple["Guess", ...] = ()  # its ancestors, the root first
    children: dict[int, "Guess"] = field(default_factory=dict)
    draw: Draw | None = None  # the child that was sampled, if one was
    row: int | None = None  # among the logits of the target's pass, if it is checked
    grammar_state: Literal["unasked", "free", "forced", "none"] = "unasked"  # what a grammar allows after it

    # The evidence for it, and what the planner makes of that.
    match: int | None = None  # for a copied token: how long a match led to it
    confidence: float | None = None  # the draft model's, if that has read the parent
    is_choice: bool = False  # whether the draft model offered it, first or not
    favourite: int | None = None  # the draft model's first choice of child
    chance: float = 1.0  # of being right, if its parent is
    path_probability: float = 1.0  # the chance that it and all its ancestors are right

    @property
    def depth(self) -> int:
        return len(self.path)

    @property
    def parent(self) -> "Guess":
        return self.path[-1]

    def child(self, token: int, origin: Origin) -> "Guess":
        """The child with this token. If it is new, it comes from `origin`."""
        if token not in self.children:
            self.children[token] = Guess(token, origin, (*self.path, self))
        return self.children[token]

    def credit(self, tokens: Iterable[int], origin: Origin) -> None:
        """Gives `origin` the credit for those of its `tokens` that are in the tree, whoever put them there."""
        guess = self
        for token in tokens:
            if token not in guess.children:
                return
            guess = guess.children[token]
            guess.origin = origin

    def branch(self) -> list["Guess"]:
        """The guesses from below the root down to this one."""
        return [*self.path, self][1:]

    def tokens(self) -> list[int]:
        """Those of its branch."""
        return [step.token for step in self.branch()]

    def sampling_input(self, length: int, guesses: Iterable["Guess"]) -> SamplingInput:
        """What follows this guess, in a tree that follows `length` certain tokens? `guesses` are among its children."""
        return SamplingInput(length + self.depth, self.tokens(), [guess.token for guess in guesses], self.draw)

    def checked_children(self) -> list["Guess"]:
        """The likeliest first."""
        return sorted((child for child in self.children.values() if child.row), key=lambda child: -child.chance)

    def checked_chain(self) -> list["Guess"]:
        """This guess, followed by its likeliest checked descendants."""
        chain = [self]
        while children := chain[-1].checked_children():
            chain.append(children[0])
        return chain
