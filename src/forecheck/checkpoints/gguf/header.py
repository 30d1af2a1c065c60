"""Parses the header of one GGUF file, trusting none of its numbers.

The `gguf` package's reader makes two arrays for each token, which takes seconds, and believes any count.
"""

import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFReader, GGUFValueType

from forecheck import _core
from forecheck.checkpoints.gguf.metadata import Metadata, Value
from forecheck.checkpoints.gguf.tensor_types import TYPES_BY_NUMBER, TensorType
from forecheck.checkpoints.remote_file import RemoteFile
from forecheck.checkpoints.source import GGUF_MAGIC, damaged
from forecheck.checkpoints.tensors import Rotation
from forecheck.checkpoints.versions import FileVersions
from forecheck.checkpoints.weights_file import RemoteWeightsFile, WeightsFile
from forecheck.checkpoints.zero_runs import Extent
from forecheck.errors import ModelError

# Several times what a vocabulary of 262,144 tokens and its merges need.
_MAX_HEADER_BYTES = 64 << 20
# The read-ahead for each entry in a list of strings. A token or a merge, with its length, usually takes less.
_USUAL_STRING_BYTES = 24
_MAX_STRINGS = 1 << 21
_MAX_ENTRIES = 1 << 16
_MAX_DIMENSIONS = 4
_VERSIONS = (2, 3)
_OLLAMA_FIRST_MXFP4 = 4  # a tensor type that GGUF itself has retired
_FREE_TEXT_PREFIXES = ("general.", "quantize.")


class StoredTensor(NamedTuple):
    name: str
    file: WeightsFile
    offset: int
    type: TensorType
    shape: tuple[int, ...]  # the slowest axis first, as in NumPy
    rotation: Rotation | None = None

    @property
    def size(self) -> int:
        return self.type.stored_bytes(self.shape)


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    tensors: list[StoredTensor]


def read_header(path: Path | RemoteFile, versions: FileVersions | None = None) -> Header:
    """Reads a file's metadata and tensor list. The shards of one model share their `versions`."""
    file: WeightsFile
    if isinstance(path, RemoteFile):
        with path.open() as stream:
            metadata, placed = _Parser(path.label, stream, path.size).header()
        file = RemoteWeightsFile(path)
    else:
        versions = versions or FileVersions()
        with versions.open(path) as stream:
            metadata, placed = _Parser(path, stream, os.fstat(stream.fileno()).st_size).header()
        file = WeightsFile(path, versions, [extent for extent, _ in placed])
    return Header(metadata, [StoredTensor(each.name, file, each.start, kind, each.shape) for each, kind in placed])


def _check_magic_and_version(path: Path, start: bytes) -> None:
    if len(start) < 8 or not start.startswith(GGUF_MAGIC):
        raise damaged(path, "it does not begin as a GGUF file does")
    if int.from_bytes(start[4:], "big") in _VERSIONS:
        raise ModelError(f"{path} is big-endian. Convert it with gguf-convert-endian, or download the usual file.")
    if (version := int.from_bytes(start[4:], "little")) not in _VERSIONS:
        raise ModelError(f"{path} is GGUF version {version}. Use a file of version 2 or 3.")


_Entry = tuple[Extent, TensorType]


class _Parser:
    """Parses a header by plain reads. With mmap, a file truncated meanwhile would kill the process with SIGBUS."""

    def __init__(self, path: Path, stream: BinaryIO, file_bytes: int) -> None:
        _check_magic_and_version(path, start := stream.read(8))
        self._path = path
        self._stream = stream
        self._file_bytes = file_bytes
        self._limit = min(self._file_bytes, _MAX_HEADER_BYTES)
        self._position = len(start)
        self._data = bytearray(start)  # the bytes read so far
        self._strings_left = _MAX_STRINGS

    def header(self) -> tuple[Metadata, list[_Entry]]:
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
        return metadata, self._with_file_offsets(tensors, alignment)

    def _with_file_offsets(self, tensors: list[_Entry], alignment: int) -> list[_Entry]:
        """Checks the tensors' alignment and bounds, and makes their offsets relative to the start of the file."""
        start = end = self._position + -self._position % alignment
        follows_q2_0 = False
        for extent, kind in sorted(tensors, key=lambda entry: entry[0].start):
            if follows_q2_0 and start + extent.start < end:
                raise ModelError(
                    f"{self._path} seems to use PrismML's first Q2_0, whose blocks differ from llama.cpp's. "
                    "Use the model's PQ2_0 or Q2_g64 file."
                )
            if extent.start % alignment or start + extent.start < end:
                raise damaged(self._path, f"{extent.name!r:.80} is misaligned or overlaps another tensor")
            end, follows_q2_0 = start + extent.end, kind.name == "Q2_0"
        if tensors and end > self._file_bytes:
            raise damaged(self._path, f"its tensors need {end:,} bytes, and it has {self._file_bytes:,}")
        return [(each._replace(start=start + each.start, end=start + each.end), kind) for each, kind in tensors]

    def _tensor(self) -> _Entry:
        name = self._string()
        shape = self._unpack(f"{self._count('I', 'dimensions', _MAX_DIMENSIONS)}Q")[::-1]
        number, offset = self._unpack("IQ")
        if number == _OLLAMA_FIRST_MXFP4 and "_exps" in name:
            raise ModelError(
                f"{self._path} stores its experts as Ollama's first files of gpt-oss did, which is not supported. "
                "Get the current file with `ollama pull` or `forecheck pull`."
            )
        if (kind := TYPES_BY_NUMBER.get(number)) is None:
            raise ModelError(
                f"{self._path} stores {name!r:.80} as the unknown tensor type {number}. "
                "Use another quantisation, such as Q4_K_M."
            )
        if not shape or 0 in shape or shape[-1] % kind.block_values:
            raise damaged(self._path, f"{name!r:.80} has the shape {shape}, which {kind.name} cannot hold")
        return Extent(name, offset, offset + kind.stored_bytes(shape), shape), kind

    def _value(self, key: str) -> Value:
        (kind,) = self._unpack("I")
        is_list = kind == GGUFValueType.ARRAY
        kind, count = self._unpack("IQ") if is_list else (kind, 1)
        if kind == GGUFValueType.STRING:
            # The quantiser records file names in the system's own encoding, and may cut them inside a character.
            strings = self._strings(count, "replace" if key.startswith(_FREE_TEXT_PREFIXES) else "strict")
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
        if count == 1:
            (length,) = self._unpack("Q")
            self._require(self._position + length)
            self._position -= 8  # The core reads the length again.
        else:
            self._read_to(self._position + count * _USUAL_STRING_BYTES)
        while True:
            try:
                strings, self._position = _core.read_strings(self._data, self._position, count, errors)
            except IndexError:
                if not self._read_to(2 * len(self._data)):
                    raise self._overrun() from None
            except UnicodeDecodeError:
                raise damaged(self._path, "a string is not UTF-8") from None
            else:
                return strings

    def _count(self, code: str, what: str, limit: int) -> int:
        (count,) = self._unpack(code)
        if count > limit:
            raise damaged(self._path, f"it claims {count:,} {what}")
        return int(count)

    def _unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self._take(struct.calcsize(f"<{codes}")))

    def _take(self, size: int) -> bytes:
        self._require(self._position + size)
        self._position += size
        return bytes(self._data[self._position - size : self._position])

    def _require(self, end: int) -> None:
        if end <= self._limit:
            self._read_to(end)
        if end > len(self._data):
            raise self._overrun()

    def _read_to(self, end: int) -> bool:
        """Reads up to `end`, within the file and the header limit. Returns whether any bytes were added."""
        more = self._stream.read(max(0, min(end, self._limit) - len(self._data)))
        self._data += more
        return bool(more)

    def _overrun(self) -> ModelError:
        limit = f"{_MAX_HEADER_BYTES >> 20} MiB" if self._limit == _MAX_HEADER_BYTES else "the end of the file"
        return damaged(self._path, f"its header runs past {limit}")
