"""The attention masks of a tree. A model makes its own for a chain."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from forecheck.backends.torch.cache import Span
from forecheck.backends.torch.devices import upload
from forecheck.backends.torch.slots import Slots


def tree_masks(
    slots: Slots, positions: Tensor, spans: Iterable[Span], dtype: torch.dtype
) -> Tensor | dict[str, Tensor]:
    """For the last slots, whose `positions` [rows] are on the device. By kind of layer, if there are several.

    A mask is [1, 1, rows, the slots that its layers show], and is added to the attention scores.
    """
    lineages = [slots.lineage(slot) for slot in range(len(slots) - len(positions), len(slots))]
    # Every row descends from the slots before the fork, so only the rest has to be sent to the device.
    fork = min(lineage.trunk for lineage in lineages)
    tail = np.zeros((1 + len(lineages), len(slots) - fork), np.int64)  # positions, and then who sees which slot
    tail[0] = [slots.lineage(slot).position for slot in range(fork, len(slots))]
    for sees, (trunk, twigs) in zip(tail[1:], lineages, strict=True):
        sees[: trunk - fork] = sees[[twig - fork for twig in twigs]] = 1
    sent = upload(tail, positions.device)
    is_ancestor = torch.nn.functional.pad(sent[1:], (fork, 0), value=1).bool()  # [rows, slots]
    queries, keys = positions[:, None], torch.cat([torch.arange(fork, device=positions.device), sent[0]])

    masks = {}
    for span in spans:
        is_seen = is_ancestor
        if span.window and span.kind == "chunked_attention":
            is_seen = is_seen & (keys // span.window == queries // span.window)
        elif span.window:
            is_seen = is_seen & (keys > queries - span.window)
        is_seen = is_seen[None, None, :, span.first_seen(min(lineage.position for lineage in lineages)) :]
        masks[span.kind] = torch.zeros_like(is_seen, dtype=dtype).masked_fill_(~is_seen, torch.finfo(dtype).min)
    return masks if len(masks) > 1 else masks.popitem()[1]
