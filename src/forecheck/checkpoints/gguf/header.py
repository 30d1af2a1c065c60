"""Parses the header of one GGUF file, trusting none of its numbers.

The `gguf` package's reader makes two arrays for each token, which takes seconds, and believes any count.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader, GGUFValueType

from forecheck import _core
from forecheck.checkpoints.gguf.metadata import Metadata, Value
from forecheck.checkpoints.source import GGUF_MAGIC, damaged
from forecheck.errors import ModelError

# Several times what a vocabulary of 262,144 tokens and its merges need.
_MAX_HEADER_BYTES = 64 << 20
_MAX_STRINGS = 1 << 21
_MAX_ENTRIES = 1 << 16
_MAX_DIMENSIONS = 4
_VERSIONS = (2, 3)
_REMARKS = ("general.", "quantize.")


class StoredTensor(NamedTuple):
    name: str
    path: Path
    offset: int
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # the slowest axis first, as in NumPy

    @property
    def size(self) -> int:
        block_values, block_bytes = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_values * block_bytes


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    tensors: list[StoredTensor]


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            _check_start(path, file.read(8))
            file_bytes = path.stat().st_size
            with mmap.mmap(file.fileno(), min(file_bytes, _MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as data:
                return _Parser(path, data, position=8).header(file_bytes)
    except OSError as cause:
        raise ModelError(f"Cannot read {path}: {cause.strerror or cause}.") from None


def _check_start(path: Path, start: bytes) -> None:
    if len(start) < 8 or not start.startswith(GGUF_MAGIC):
        raise damaged(path, "it does not begin as a GGUF file does")
    if int.from_bytes(start[4:], "big") in _VERSIONS:
        raise ModelError(f"{path} is big-endian. Convert it with gguf-convert-endian, or download the usual file.")
    if (version := int.from_bytes(start[4:], "little")) not in _VERSIONS:
        raise ModelError(f"{path} is GGUF version {version}. Use a file of version 2 or 3.")


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap, position: int) -> None:
        self._path = path
        self._data = data
        self._position = position
        self._strings_left = _MAX_STRINGS

    def header(self, file_bytes: int) -> Header:
        tensor_count, key_count = self._count("Q", "tensors", _MAX_ENTRIES), self._count("Q", "keys", _MAX_ENTRIES)
        values: dict[str, Value] = {}
        for _ in range(key_count):
            if (key := self._string()) in values:
                raise damaged(self._path, f"it has the key {key!r:.80} twice")
            values[key] = self._value(key)
        metadata = Metadata(self._path, values)
        tensors = [self._tensor() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", int, GGUF_DEFAULT_ALIGNMENT)
        if alignment < 1 or alignment.bit_count() != 1:
            raise metadata.refusal("general.alignment", "a power of two")
        return Header(metadata, self._placed(tensors, alignment, file_bytes))

    def _placed(self, tensors: list[StoredTensor], alignment: int, file_bytes: int) -> list[StoredTensor]:
        """With offsets from the start of the file."""
        start = end = self._position + -self._position % alignment
        for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
            if tensor.offset % alignment or start + tensor.offset < end:
                raise damaged(self._path, f"{tensor.name!r:.80} is misaligned or overlaps another tensor")
            end = start + tensor.offset + tensor.size
        if tensors and end > file_bytes:
            raise damaged(self._path, f"its tensors need {end:,} bytes, and it has {file_bytes:,}")
        return [tensor._replace(offset=start + tensor.offset) for tensor in tensors]

    def _tensor(self) -> StoredTensor:
        name = self._string()
        shape = self._unpack(f"{self._count('I', 'dimensions', _MAX_DIMENSIONS)}Q")[::-1]
        number, offset = self._unpack("IQ")
        if number not in GGML_QUANT_SIZES:
            raise ModelError(
                f"{self._path} stores {name!r:.80} as the unknown tensor type {number}. "
                "Use another quantisation, such as Q4_K_M, or upgrade the gguf package."
            )
        kind = GGMLQuantizationType(number)
        if not shape or 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise damaged(self._path, f"{name!r:.80} has the shape {shape}, which {kind.name} cannot hold")
        return StoredTensor(name, self._path, offset, kind, shape)

    def _value(self, key: str) -> Value:
        (kind,) = self._unpack("I")
        is_list = kind == GGUFValueType.ARRAY
        kind, count = self._unpack("IQ") if is_list else (kind, 1)
        if kind == GGUFValueType.STRING:
            # The quantiser records file names in the system's own encoding, and may cut them inside a character.
            strings = self._strings(count, "replace" if key.startswith(_REMARKS) else "strict")
            return strings if is_list else strings[0]
        if kind not in GGUFReader.gguf_scalar_to_np:
            raise damaged(self._path, f"{key!r:.80} is a nested list or has an unknown type")
        item = np.dtype(GGUFReader.gguf_scalar_to_np[kind])
        numbers = np.frombuffer(self._take(count * item.itemsize), item)
        if is_list:
            return numbers
        # The shortest decimal of a float32 is what its author wrote: 0.7, and not 0.699999988.
        scalar: int | float | bool = float(str(numbers[0])) if item.kind == "f" else numbers[0].item()
        return scalar

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int, errors: str = "strict") -> list[str]:
        if count > self._strings_left:
            raise damaged(self._path, f"it claims a list of {count:,} strings")
        self._strings_left -= count
        try:
            strings, self._position = _core.read_strings(self._data, self._position, count, errors)
        except IndexError:
            raise self._overrun() from None
        except UnicodeDecodeError:
            raise damaged(self._path, "a string is not UTF-8") from None
        return strings

    def _count(self, code: str, what: str, limit: int) -> int:
        (count,) = self._unpack(code)
        if count > limit:
            raise damaged(self._path, f"it claims {count:,} {what}")
        return int(count)

    def _unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self._take(struct.calcsize(f"<{codes}")))

    def _take(self, size: int) -> bytes:
        if self._position + size > len(self._data):
            raise self._overrun()
        self._position += size
        return self._data[self._position - size : self._position]

    def _overrun(self) -> ModelError:
        limit = f"{_MAX_HEADER_BYTES >> 20} MiB" if len(self._data) == _MAX_HEADER_BYTES else "the end of the file"
        return damaged(self._path, f"its header runs past {limit}")
