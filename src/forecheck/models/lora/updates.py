"""Gathers the adapters' factors for one projection, however the base and each adapter fuse and order its layers."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forecheck.checkpoints.adapters import MERGE_REMEDY
from forecheck.checkpoints.lora.adapter import Adapter
from forecheck.checkpoints.source import damaged
from forecheck.checkpoints.tensors import Floats, Tensor
from forecheck.errors import ModelError
from forecheck.models.weights import Weights

Order = NDArray[np.intp]

_log = logging.getLogger("forecheck")


class Update(NamedTuple):
    """Adds `b @ a @ x + bias` to a projection's output. Every scale is already part of `b` and `bias`."""

    a: Floats  # [rank, inputs]
    b: Floats  # [outputs, rank]
    bias: Floats  # [outputs]


class Arrangement(NamedTuple):
    """For a projection whose order differs from file to file: an adapter's index for each of the base's."""

    parts: Mapping[str, int]  # the projection's layers, with their rows, as a file has them if it does not fuse them
    rows: Callable[[Adapter], Order] | None = None
    columns: Callable[[Adapter], Order] | None = None


class Updates:
    """The adapters of one model. Notes which of their layers it hands out, so that none is skipped in silence."""

    def __init__(self, adapters: Sequence[Adapter], arrangements: Mapping[str, Arrangement]) -> None:
        self._adapters, self._arrangements = adapters, arrangements
        self._used: set[str] = set()

    def find(self, outputs: Mapping[str, int], width: int, fused: str | None = None) -> Update | None:
        """The update to these layers' outputs, side by side. An adapter may have them as the one layer `fused`.

        The factors of several layers or adapters join along the rank, so each is one block of `b`.
        """
        fused = fused or next(iter(outputs))
        arrangement = self._arrangements.get(fused, Arrangement(outputs))
        *starts, total = itertools.accumulate(arrangement.parts.values(), initial=0)
        places = {fused: (0, total)}
        places |= {layer: (start, rows) for start, (layer, rows) in zip(starts, arrangement.parts.items(), strict=True)}
        self._used.update(places)
        blocks = [
            _rearranged(block, adapter, arrangement)
            for adapter in self._adapters
            for block in _blocks(adapter, places, total, width)
        ]
        if not blocks:
            return None
        a, b, biases = zip(*blocks, strict=True)
        return Update(np.vstack(a), np.hstack(b), np.sum(biases, axis=0))

    def refuse_unused(self, weights: Weights) -> None:
        for adapter in self._adapters:
            unused = sorted(adapter.factors.keys() - self._used)
            for layer in unused:
                if f"{layer}.weight" not in weights:
                    raise ModelError(f"{adapter.name} is an adapter for another model: this one has no {layer}.")
                if f"{layer}.weight" not in weights.ignored:
                    raise ModelError(f"{adapter.name} adapts {layer}, which is not supported. {MERGE_REMEDY}")
            if unused:
                message = "%s adapts %d layers that the model never runs, such as %s."
                _log.warning(message, adapter.name, len(unused), min(unused))


def _blocks(adapter: Adapter, places: Mapping[str, tuple[int, int]], total: int, width: int) -> Iterator[Update]:
    """The update of each layer that the adapter has. `places` has each one's first row and its number of rows."""
    for layer, (start, rows) in places.items():
        if not (factors := adapter.factors.get(layer)):
            continue
        if factors.shape != (rows, width):
            raise ModelError(
                f"{adapter.name} is an adapter for another model: it has {layer} in the shape {factors.shape}, "
                f"and this model in {(rows, width)}."
            )
        a, gain = _read(factors.a), adapter.scale * factors.gain
        b, bias = np.zeros((total, factors.rank), np.float32), np.zeros(total, np.float32)
        b[start : start + rows] = gain * _read(factors.b)
        if factors.bias:
            bias[start : start + rows] = gain * _read(factors.bias)
        yield Update(a.T if factors.is_a_transposed else a, b, bias)


def _rearranged(update: Update, adapter: Adapter, arrangement: Arrangement) -> Update:
    rows = arrangement.rows(adapter) if arrangement.rows else slice(None)
    columns = arrangement.columns(adapter) if arrangement.columns else slice(None)
    return Update(update.a[:, columns], update.b[rows], update.bias[rows])


def _read(tensor: Tensor) -> Floats:
    values = np.concatenate([chunk.copy() for _, chunk in tensor.float_chunks()])
    if not np.isfinite(values).all():
        raise damaged(tensor.path, f"{tensor.name} holds NaN or infinity")
    return values.reshape(tensor.shape)
