"""The guesses for one pass."""

from dataclasses import dataclass, field
from typing import Literal

from forecheck.sampling.rules import Draw

Origin = Literal["target", "model"]


@dataclass(eq=False, slots=True)
class Guess:
    """A guessed token, or at the root the last certain one."""

    token: int
    origin: Origin = "target"
    path: tuple["Guess", ...] = ()  # its ancestors, the root first
    children: dict[int, "Guess"] = field(default_factory=dict)
    draw: Draw | None = None  # the child that was sampled, if one was
    row: int | None = None  # in the target's pass, if it is checked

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

    def guessed_tokens(self) -> list[int]:
        """The tokens from below the root down to this one."""
        return [guess.token for guess in (*self.path, self)[1:]]

    def checked_children(self) -> list["Guess"]:
        return [child for child in self.children.values() if child.row is not None]
