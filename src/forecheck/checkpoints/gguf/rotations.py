"""Reads the keys under `prism.hadamard`, which list the matrices that were rotated before they were quantised."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping

import numpy as np

from forecheck.checkpoints.gguf.header import StoredTensor
from forecheck.checkpoints.gguf.metadata import Metadata
from forecheck.checkpoints.source import damaged
from forecheck.checkpoints.tensors import Rotation

_PREFIX = "prism.hadamard."
_CHOICES: dict[str, tuple[int | str, ...]] = {
    "version": (1, 2),
    "transform": ("normalized-sylvester-walsh-hadamard",),
    "axis": ("input-last-dimension",),
    "sign_mode": ("identity", "explicit"),
}
# The matrices that each list may name. An embedding is rotated just as the others are, and is only read differently.
_LISTS = {
    "weight_names": re.compile(
        r"(output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down|gate_up)(_exps|_shexp)?|ssm_out))\.weight"
    ),
    "inverse_weight_names": re.compile(r"token_embd\.weight"),
}
_KEYS = {*_CHOICES, *_LISTS, "block_size", "sign_widths", "sign_values", "gdn_v_grouped", "tied_output"}


def with_rotations(metadata: Metadata, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The tensors, each with any rotation that the file declares for it."""
    keys = {key.removeprefix(_PREFIX) for key in metadata.values if key.startswith(_PREFIX)}
    if not keys:
        return dict(stored)
    if unknown := keys - _KEYS:
        raise metadata.unsupported(_PREFIX + min(unknown))
    for key, choices in _CHOICES.items():
        if key not in keys:
            raise damaged(metadata.path, f"it lacks {_PREFIX}{key}")
        if not isinstance(value := metadata.values[_PREFIX + key], int | str) or value not in choices:
            raise metadata.unsupported(_PREFIX + key)
    size, is_grouped = metadata.get(_PREFIX + "block_size", int), metadata.get(_PREFIX + "gdn_v_grouped", bool, False)
    if size < 1 or size.bit_count() != 1:
        raise metadata.refusal(_PREFIX + "block_size", "a power of two")
    signs = _signs_by_width(metadata)

    @functools.cache  # Only matrices with the same `Rotation` object are fused.
    def rotation(width: int, regroups_heads: bool) -> Rotation:
        if width % size:
            raise metadata.refusal(_PREFIX + "block_size", f"a divisor of {width}")
        if signs is not None and width not in signs:
            raise damaged(metadata.path, f"{_PREFIX}sign_widths lacks {width}")
        order = _grouped_order(metadata, width) if regroups_heads else []
        return Rotation(size, [1.0] * width if signs is None else signs[width], order)

    return dict(stored) | {
        tensor.name: tensor._replace(rotation=rotation(tensor.shape[-1], is_grouped and ".ssm_out." in tensor.name))
        for tensor in _listed_tensors(metadata, stored)
    }


def _listed_tensors(metadata: Metadata, stored: Mapping[str, StoredTensor]) -> Iterator[StoredTensor]:
    for key, allowed in _LISTS.items():
        is_left_out = key == "inverse_weight_names" and _PREFIX + key not in metadata.values
        for name in [] if is_left_out else metadata.strings(_PREFIX + key):
            if not (name in stored and allowed.fullmatch(name)):
                raise damaged(metadata.path, f"{_PREFIX}{key} lists {name!r:.80}, which is absent or cannot be rotated")
            yield stored[name]


def _signs_by_width(metadata: Metadata) -> dict[int, list[float]] | None:
    if metadata.get(_PREFIX + "sign_mode", str) == "identity":
        return None
    stored = metadata.values.get(_PREFIX + "sign_widths")
    if not (isinstance(stored, np.ndarray) and stored.dtype.kind in "iu" and (stored > 0).all()):
        raise metadata.refusal(_PREFIX + "sign_widths", "a list of sizes")
    widths = stored.tolist()
    signs = metadata.numbers(_PREFIX + "sign_values", sum(widths)).astype(np.float32)
    if len(set(widths)) < len(widths) or (np.abs(signs) != 1).any():
        raise metadata.refusal(_PREFIX + "sign_values", "one run of 1 and -1 for each width")
    ends = itertools.accumulate(widths)
    return {width: signs[end - width : end].tolist() for width, end in zip(widths, ends, strict=True)}


def _grouped_order(metadata: Metadata, width: int) -> list[int]:
    """A delta net's output columns in transformers' order of heads, from GGUF's. See `DeltaNet.is_tiled`."""
    section = f"{metadata.get('general.architecture', str)}.ssm"
    heads, key_heads = (metadata.get(f"{section}.{key}", int) for key in ("time_step_rank", "group_count"))
    if min(heads, key_heads) < 1 or heads % key_heads or width % heads:
        raise metadata.refusal(f"{section}.time_step_rank", f"a multiple of {key_heads} that divides {width}")
    return list(map(int, np.arange(width).reshape(heads // key_heads, key_heads, -1).swapaxes(0, 1).ravel()))
