"""Reads safetensors a few rows at a time, so that loading never holds a second copy of a model."""

import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from forecheck.checkpoints.source import damaged
from forecheck.errors import ModelError

_ITEM_BYTES = {"bf16": 2, "f16": 2, "f32": 4}
# Small enough to be packed while it is still in the core's cache.
_CHUNK_BYTES = 1 << 19
_MISMATCH = "Check that config.json and the weights belong together."


@dataclass(frozen=True)
class Tensor:
    name: str
    path: Path
    offset: int
    format: str
    shape: tuple[int, ...]

    def chunks(self) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Each first row's number, with stored bytes [rows, row bytes] that the next chunk overwrites."""
        rows = self.shape[0] if len(self.shape) > 1 else 1
        row_bytes = self.shape[-1] * _ITEM_BYTES[self.format]
        buffer = np.empty((min(rows, max(1, _CHUNK_BYTES // row_bytes)), row_bytes), np.uint8)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for first in range(0, rows, len(buffer)):
                chunk = buffer[: rows - first]
                if file.readinto(chunk.data) != chunk.nbytes:
                    raise damaged(self.path, f"it ends inside {self.name}")
                yield first, chunk

    def vector(self) -> list[float]:
        ((_, stored),) = self.chunks()
        if self.format == "bf16":
            stored = (stored.view(np.uint16).astype(np.uint32) << 16).view(np.uint8)
        values = stored.view(np.float16 if self.format == "f16" else np.float32).ravel()
        if not np.isfinite(values).all():
            raise damaged(self.path, f"{self.name} holds NaN or infinity")
        return list(map(float, values.tolist()))


class Tensors:
    """The tensors of one model's files, by name."""

    def __init__(self, model: str, paths: Iterable[Path]) -> None:
        self._model = model
        self._by_name = {tensor.name: tensor for path in paths for tensor in _read_header(path)}

    def differs(self, name: str, other: str) -> bool:
        """Whether `name` is stored, and is no copy of `other`."""
        first, second = self._by_name.get(name), self._by_name.get(other)
        if first is None or second is None or (first.format, first.shape) != (second.format, second.shape):
            return first is not None
        pairs = zip(first.chunks(), second.chunks(), strict=True)
        return not all(np.array_equal(ours, theirs) for (_, ours), (_, theirs) in pairs)

    def refuse_others(self, used: Collection[str]) -> None:
        """A weight that the architecture has no use for means that the model is not what it seems."""
        for name in sorted(self._by_name.keys() - used):
            if name.endswith((".weight", ".bias")):
                raise ModelError(f"{self._model} has a tensor {name} that its config does not call for. {_MISMATCH}")

    def get(self, name: str, *shape: int) -> Tensor:
        if (tensor := self._by_name.get(name)) is None:
            raise ModelError(f"{self._model} lacks the tensor {name}. {_MISMATCH}")
        if tensor.format not in _ITEM_BYTES:
            raise ModelError(f"{self._model} stores {name} as {tensor.format}. Use bf16, f16 or f32 weights.")
        if tensor.shape != shape:
            raise ModelError(f"In {self._model}, {name} has the shape {tensor.shape}, not {shape}. {_MISMATCH}")
        return tensor


def _read_header(path: Path) -> list[Tensor]:
    # The library checks the header against the file. It gives no offsets, and NumPy no bf16.
    try:
        with path.open("rb") as file, safe_open(path, "numpy"):
            header_bytes = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_bytes))
    except SafetensorError as cause:
        raise damaged(path, cause) from None
    except OSError as cause:
        raise ModelError(f"Cannot read {path}: {cause.strerror or cause}.") from None
    start = 8 + header_bytes
    return [
        Tensor(name, path, start + entry["data_offsets"][0], entry["dtype"].lower(), tuple(entry["shape"]))
        for name, entry in header.items()
        if name != "__metadata__"
    ]
