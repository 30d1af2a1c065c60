"""The attention masks of a tree. For a chain a model makes its own, unless its pass is replayed from CUDA graphs."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from forecheck.backends.torch.cache import AttentionSpan
from forecheck.backends.torch.devices import upload
from forecheck.backends.torch.slots import SlotTree

# CUDA's fused attention copies a mask, in every layer, unless its rows start at multiples of this many values.
_MASK_ALIGNMENT = 16


def layer_masks(
    slots: SlotTree, positions: Tensor, spans: Sequence[AttentionSpan], dtype: torch.dtype
) -> Sequence[Tensor | None]:
    """Each layer's mask for the last slots, or None where a lone row attends to all that the cache shows it."""
    if len(positions) == 1 and slots.trunk == len(slots) and all(span.kind != "chunked_attention" for span in spans):
        return [None] * len(spans)
    masks = tree_masks(slots, positions, set(spans), dtype)
    return [masks[span.kind] for span in spans]


def tree_masks(
    slots: SlotTree, positions: Tensor, spans: Iterable[AttentionSpan], dtype: torch.dtype
) -> dict[str, Tensor]:
    """The masks for the last slots, whose `positions` [rows] are on the device, by type of layer.

    A mask is [1, 1, rows, the slots visible to that type of layer], and is added to the attention scores.
    """
    lineages = [slots.lineage(slot) for slot in range(len(slots) - len(positions), len(slots))]
    # Every row descends from the slots before the fork, so only the rest has to be sent to the device.
    fork = min(lineage.trunk for lineage in lineages)
    tail = np.zeros((1 + len(lineages), len(slots) - fork), np.int64)  # the positions, then one mask per row
    tail[0] = [slots.lineage(slot).position for slot in range(fork, len(slots))]
    for mask, (trunk, branch) in zip(tail[1:], lineages, strict=True):
        mask[: trunk - fork] = mask[[slot - fork for slot in branch]] = 1
    uploaded = upload(tail, positions.device)
    is_ancestor = torch.nn.functional.pad(uploaded[1:], (fork, 0), value=1).bool()  # [rows, slots]
    queries, keys = positions[:, None], torch.cat([torch.arange(fork, device=positions.device), uploaded[0]])

    masks, first_position = {}, min(lineage.position for lineage in lineages)
    for span in spans:
        is_visible = is_ancestor
        if span.window and span.kind == "chunked_attention":
            is_visible = is_visible & (keys // span.window == queries // span.window)
        elif span.window:
            is_visible = is_visible & (keys > queries - span.window)
        is_visible = is_visible[None, None, :, span.first_visible_position(first_position) :]
        width = is_visible.shape[-1]
        padded = is_visible.new_zeros(1, 1, len(lineages), width + -width % _MASK_ALIGNMENT, dtype=dtype)
        masks[span.kind] = padded[..., :width].masked_fill_(~is_visible, torch.finfo(dtype).min)
    return masks
