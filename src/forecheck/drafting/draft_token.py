"""One guessed token, and the evidence for it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from forecheck.sampling.rules import Draw
from forecheck.sampling.sampler import SamplingInput

Origin = Literal["target", "model", "lookup", "prediction", "drafter", "grammar"]


class Source(Protocol):
    """What a tree knows of whoever proposed a guess."""

    origin: Origin
    is_private: bool  # whether its guesses may be another client's text, which a reply must not show

    def claim(self, guess: "DraftToken") -> float:
        """The chance that it is right, before any outcome has been counted."""


@dataclass(eq=False, slots=True)
class DraftToken:
    """A node of a draft tree. The root is the last token of the text. Only `DraftTree` writes to these fields."""

    token: int
    origin: Origin = "target"
    path: tuple["DraftToken", ...] = ()  # its ancestors, the root first
    source: Source | None = None  # none for the root, and for what a grammar forces
    children: dict[int, "DraftToken"] = field(default_factory=dict)
    draw: Draw | None = None  # the child that was sampled, if one was
    row: int | None = None  # among the logits of the target's pass, if it is checked
    is_private: bool = False  # whether a private source guessed it, first or not
    grammar_state: Literal["unasked", "free", "forced", "none"] = "unasked"  # what a grammar allows after it

    # The evidence for it, and what the planner makes of that.
    match: int | None = None  # for a copied token: how long a match led to it
    confidence: float | None = None  # the draft model's, if that has read the parent
    favourite: int | None = None  # the draft model's first choice of child
    accept_prob: float = 1.0  # of being right, if its parent is
    path_probability: float = 1.0  # the chance that it and all its ancestors are right

    @property
    def depth(self) -> int:
        return len(self.path)

    @property
    def parent(self) -> "DraftToken":
        return self.path[-1]

    def branch(self) -> list["DraftToken"]:
        """The guesses from below the root down to this one."""
        return [*self.path, self][1:]

    def tokens(self) -> list[int]:
        """Those of its branch."""
        return [step.token for step in self.branch()]

    def sampling_input(self, length: int, guesses: Iterable["DraftToken"]) -> SamplingInput:
        """What follows this guess, in a tree that follows `length` certain tokens? `guesses` are among its children."""
        return SamplingInput(length + self.depth, self.tokens(), [guess.token for guess in guesses], self.draw)

    def checked_children(self) -> list["DraftToken"]:
        """The likeliest first."""
        return sorted((child for child in self.children.values() if child.row), key=lambda child: -child.accept_prob)

    def shown_chain(self) -> list["DraftToken"]:
        """Its likeliest checked descendants. None beside a private guess, which may have shaped its siblings too."""
        if any(child.is_private for child in self.children.values()):
            return []
        return [best[0], *best[0].shown_chain()] if (best := self.checked_children()) else []


def outcomes(root: DraftToken, accepted: Sequence[DraftToken], last_token: int) -> Iterable[tuple[DraftToken, int]]:
    """Each place on the accepted branch, with the token that the target wrote after it."""
    return zip([root, *accepted], [*(guess.token for guess in accepted), last_token], strict=True)
