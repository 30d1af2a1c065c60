"""All that the engine asks of a model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Logits = NDArray[np.float32]
# A pass's logits, left where they were computed.
PassLogits: TypeAlias = "Logits | Tensor"


class ModelShape(Protocol):
    """What is known of a model before its weights are fetched."""

    @property
    def model_type(self) -> str: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def context(self) -> int: ...

    @property
    def parameters(self) -> int: ...

    @property
    def active_parameters(self) -> int:
        """Those that one row reads."""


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

    def run(self, rows: Sequence[Row]) -> PassLogits:
        """Caches the rows, and returns float32 logits [wanted rows, vocabulary].

        A GPU may still be computing them, until someone reads them. If no row is wanted, the pass is over.
        """

    def keep(self, sequence: int, length: int, branch: Sequence[int] = ()) -> None:
        """Keeps the first `length` slots, followed by those of `branch`, which descends from them.

        A sequence begins when a row first names it. Keeping nothing frees it.
        """

    def release(self, sequence: int, length: int) -> int:
        """May free what only prefixes shorter than `length` need, of a sequence that is one chain.

        Returns its floor: the shortest prefix that can still be kept or forked.
        """

    def fork(self, source: int, sequence: int, length: int) -> None:
        """Makes `sequence` the first `length` slots of `source`, which must form a chain. It has the same floor."""

    def cache_bytes(self) -> int:
        """The memory that all its sequences take."""

    def close(self) -> None:
        """Frees the weights and the cache, whoever still refers to this. Nothing else may be called after it."""
