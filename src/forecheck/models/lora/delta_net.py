"""Maps an adapter's order of a delta net's heads to the base's. llama.cpp's converter changes that order."""

from functools import partial

import numpy as np

from forecheck.checkpoints.lora.adapter import Adapter
from forecheck.models.architecture import Architecture
from forecheck.models.delta_net import DeltaNet
from forecheck.models.lora.updates import Arrangement, Order
from forecheck.models.weights import Weights

# A range of rows: its width, and whether it is divided among the value heads rather than the key heads.
_Range = tuple[int, bool]


def delta_net_arrangements(architecture: Architecture, weights: Weights) -> dict[str, Arrangement]:
    arrangements = {}
    for index, (net, _) in enumerate(architecture.layers):
        if not isinstance(net, DeltaNet):
            continue
        name = f"model.layers.{index}.{net.module}"
        keys, values, gates = (net.key_heads * net.key_dim, False), (net.heads * net.value_dim, True), (net.heads, True)
        for parts in ({"qkv": [keys, keys, values], "z": [values]}, {"b": [gates], "a": [gates]}):
            fused, ranges = f"{name}.in_proj_{''.join(parts)}", [each for part in parts.values() for each in part]
            rows = {f"{name}.in_proj_{letters}": sum(width for width, _ in part) for letters, part in parts.items()}
            order = partial(_adapter_order, net, ranges, fused, f"{fused}.weight" in weights)
            arrangements[fused] = Arrangement(rows, rows=order)
        order = partial(_adapter_order, net, [values], None, False)
        arrangements[f"{name}.out_proj"] = Arrangement({f"{name}.out_proj": architecture.hidden_size}, columns=order)
    return arrangements


def _adapter_order(net: DeltaNet, ranges: list[_Range], fused: str | None, is_fused: bool, adapter: Adapter) -> Order:
    """`is_fused` is whether the base stores the layer `fused`. The converter tiles a net only if it is not grouped."""
    theirs = _stored_order(
        net, ranges, adapter.is_gguf and not net.is_grouped, net.is_grouped and fused in adapter.factors
    )
    return np.argsort(theirs)[_stored_order(net, ranges, net.is_tiled, net.is_grouped and is_fused)]


def _stored_order(net: DeltaNet, ranges: list[_Range], is_tiled: bool, is_grouped: bool) -> Order:
    """The index that each stored row would have in a file that is neither tiled nor grouped. See `DeltaNet`."""
    pieces, start = [], 0
    for width, has_value_heads in ranges:
        rows: Order = np.arange(start, start + width)
        start += width
        if is_tiled and has_value_heads:
            rows = rows.reshape(net.key_heads, net.heads // net.key_heads, -1).swapaxes(0, 1)
        pieces.append(rows.reshape(net.key_heads if is_grouped else 1, -1))
    return np.hstack(pieces).ravel()
