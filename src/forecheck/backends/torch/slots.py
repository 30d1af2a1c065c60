"""Which cached slot of a sequence descends from which."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Lineage(NamedTuple):
    """A slot and its ancestors: the first `trunk` slots, and then `twigs`."""

    trunk: int
    twigs: tuple[int, ...] = ()

    @property
    def position(self) -> int:
        return self.trunk + len(self.twigs) - 1

    def slots(self) -> NDArray[np.int64]:
        return np.concatenate([np.arange(self.trunk), np.array(self.twigs, np.int64)])


class Slots:
    """The trunk is the leading slots that form one chain. It is most of them, and takes no bookkeeping."""

    def __init__(self) -> None:
        self.trunk = 0
        self._twigs: list[Lineage] = []

    def __len__(self) -> int:
        return self.trunk + len(self._twigs)

    def lineage(self, slot: int) -> Lineage:
        if not 0 <= slot < len(self):
            raise ValueError(f"There is no slot {slot}.")
        return Lineage(slot + 1) if slot < self.trunk else self._twigs[slot - self.trunk]

    def append(self, parent: int | None) -> None:
        trunk, twigs = Lineage(0) if parent is None else self.lineage(parent)
        if trunk == len(self):
            self.trunk += 1
        else:
            self._twigs.append(Lineage(trunk, (*twigs, len(self))))

    def truncate(self, length: int) -> None:
        del self._twigs[max(0, length - self.trunk) :]
        self.trunk = min(self.trunk, length)

    def keep(self, length: int, branch: Sequence[int]) -> None:
        """As in the backend protocol."""
        position = self.lineage(branch[0]).position if branch else 0
        parent = int(self.lineage(branch[0]).slots()[-2]) if position else None
        self.truncate(length)
        for _ in branch:
            self.append(parent)
            parent = len(self) - 1
