"""The tree that the cached slots of one sequence form."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Lineage(NamedTuple):
    """A slot and its ancestors: the first `trunk` slots, and then those in `branch`."""

    trunk: int
    branch: tuple[int, ...] = ()

    @property
    def position(self) -> int:
        return self.trunk + len(self.branch) - 1

    def slots(self) -> NDArray[np.int64]:
        return np.concatenate([np.arange(self.trunk), np.array(self.branch, np.int64)])


class SlotTree:
    """The ancestors of every slot. Most slots are in the trunk, the leading chain, which is stored as just a count."""

    def __init__(self) -> None:
        self.trunk = 0
        self._branch_lineages: list[Lineage] = []  # one for each slot after the trunk

    def __len__(self) -> int:
        return self.trunk + len(self._branch_lineages)

    def lineage(self, slot: int) -> Lineage:
        if not 0 <= slot < len(self):
            raise ValueError(f"There is no slot {slot}.")
        return Lineage(slot + 1) if slot < self.trunk else self._branch_lineages[slot - self.trunk]

    def append(self, parent: int | None) -> None:
        trunk, branch = Lineage(0) if parent is None else self.lineage(parent)
        if trunk == len(self):
            self.trunk += 1
        else:
            self._branch_lineages.append(Lineage(trunk, (*branch, len(self))))

    def keep(self, length: int, branch: Sequence[int]) -> None:
        """Mirrors `Backend.keep`."""
        position = self.lineage(branch[0]).position if branch else 0
        parent = int(self.lineage(branch[0]).slots()[-2]) if position else None
        del self._branch_lineages[max(0, length - self.trunk) :]
        self.trunk = min(self.trunk, length)
        for _ in branch:
            self.append(parent)
            parent = len(self) - 1
