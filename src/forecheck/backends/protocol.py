"""All that the engine asks of a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]


class Row(NamedTuple):
    """One token of a batch. It takes the next free slot of its sequence, and sees its ancestors only.

    Its position is its number of ancestors, so a prefill chunk and a draft tree are the same thing.
    """

    token: int
    sequence: int
    parent: int | None  # a slot of the sequence, filled by an earlier pass or an earlier row
    wants_logits: bool


class Backend(Protocol):
    @property
    def vocab_size(self) -> int: ...

    def run(self, rows: Sequence[Row]) -> Logits:
        """Caches the rows, and returns logits [wanted rows, vocabulary]."""

    def keep(self, sequence: int, length: int, branch: Sequence[int] = ()) -> None:
        """Keeps the first `length` slots, followed by those of `branch`, which descends from them.

        A sequence begins when a row first names it. Keeping nothing frees it.
        """
