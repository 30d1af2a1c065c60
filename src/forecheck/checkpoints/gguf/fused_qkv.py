"""Splits the matrix in which a GGUF file may hold a layer's query, key and value projections together."""

import re
from collections.abc import Iterator, Mapping

from forecheck.checkpoints.gguf.header import StoredTensor
from forecheck.checkpoints.gguf.layout import GgufLayout
from forecheck.checkpoints.source import damaged

_FUSED = re.compile(r"(blk\.\d+)\.attn_qkv\.(weight|bias)")


def split_qkv(stored: Mapping[str, StoredTensor], layout: GgufLayout) -> dict[str, StoredTensor]:
    """The tensors as they would be in a file without the fusion. The parts are ranges of the stored rows."""
    if "blk.N.attn_q" not in layout.names:  # The architecture itself has one matrix, as GPT-2 does.
        return dict(stored)
    by_name: dict[str, StoredTensor] = {}
    for part in (part for tensor in stored.values() for part in _parts(tensor, stored, layout)):
        if by_name.setdefault(part.name, part) is not part:
            raise damaged(part.file.path, f"it has {part.name} both by itself and within attn_qkv")
    return by_name


def _parts(tensor: StoredTensor, stored: Mapping[str, StoredTensor], layout: GgufLayout) -> Iterator[StoredTensor]:
    found = _FUSED.fullmatch(tensor.name)
    output = found and (stored.get(f"{found[1]}.attn_output.weight") or stored.get(f"{found[1]}.attn_out.weight"))
    # A delta net's input projection has the same name, in a layer without attention's output projection.
    if not (found and output):
        yield tensor
        return
    query_rows = output.shape[-1] * (2 if layout.has_gated_queries else 1)
    key_rows, odd_rows = divmod(tensor.shape[0] - query_rows, 2)
    if key_rows < 1 or odd_rows:
        raise damaged(tensor.file.path, f"{tensor.name} has the shape {tensor.shape}")
    offset = tensor.offset
    for letter, rows in zip("qkv", (query_rows, key_rows, key_rows), strict=True):
        name = f"{found[1]}.attn_{letter}.{found[2]}"
        yield (part := tensor._replace(name=name, offset=offset, shape=(rows, *tensor.shape[1:])))
        offset += part.size
