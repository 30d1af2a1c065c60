"""Gathers a model that is split over several files. The first shard holds the metadata."""

import re

from forecheck.checkpoints.gguf.header import Header, StoredTensor, read_header
from forecheck.checkpoints.gguf.rotations import with_rotations
from forecheck.checkpoints.gguf.source import GgufSource
from forecheck.checkpoints.source import damaged
from forecheck.errors import ModelError

_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf")
_REMEDY = "Download all its shards again."


def first_shard(source: GgufSource) -> Header:
    named = read_header(source.shard(source.path.name), source.versions)
    return _read_shard(source, named, 0) if named.metadata.get("split.no", int, 0) else named


def stored_tensors(source: GgufSource, first: Header) -> dict[str, StoredTensor]:
    others = (_read_shard(source, first, index) for index in range(1, first.metadata.get("split.count", int, 1)))
    by_name: dict[str, StoredTensor] = {}
    for header in (first, *others):
        for tensor in header.tensors:
            if by_name.setdefault(tensor.name, tensor) is not tensor:
                raise damaged(tensor.file.path, f"the model has the tensor {tensor.name!r:.80} twice")
    if (expected := first.metadata.get("split.tensors.count", int, len(by_name))) != len(by_name):
        raise ModelError(f"The shards of {source.name} hold {len(by_name)} tensors, not {expected}. {_REMEDY}")
    if not by_name:
        raise ModelError(f"{source.name} holds no tensors. Name a whole model, not a vocabulary.")
    return with_rotations(first.metadata, by_name)


def _read_shard(source: GgufSource, known: Header, index: int) -> Header:
    count = known.metadata.get("split.count", int)
    if (name := _SHARD_NAME.fullmatch(source.path.name)) is None:
        raise ModelError(
            f"{source.name} is one of {count} shards, which are found by name. "
            f"Name them NAME-00001-of-{count:05}.gguf and so on."
        )
    header = read_header(source.shard(f"{name[1]}-{index + 1:05}-of-{count:05}.gguf"), source.versions)
    total = known.metadata.get("split.tensors.count", int)
    expected = {"split.no": index, "split.count": count, "split.tensors.count": total}
    if any(header.metadata.get(key, int, -1) != value for key, value in expected.items()):
        raise ModelError(f"{header.metadata.path} is not shard {index + 1} of {source.name}. {_REMEDY}")
    return header
