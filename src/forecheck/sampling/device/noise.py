"""The keyed Gumbel noise, from the same bits as on the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from forecheck.backends.torch.devices import upload

# SplitMix64.
_STRIDE = 0x9E3779B97F4A7C15
_MIXING = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # shifts and factors
_LAST_SHIFT = 31


def gumbel(keys: Sequence[int], like: Tensor) -> Tensor:
    """Noise [rows, vocabulary], with a stream for each row's key. Signed arithmetic wraps to the same bits."""
    starts = upload(np.array(keys, np.uint64).view(np.int64), like.device)
    bits = torch.arange(like.shape[1], device=like.device) * _signed(_STRIDE) + starts[:, None]
    for shift, factor in _MIXING:
        bits = (bits ^ _shifted(bits, shift)) * _signed(factor)
    bits ^= _shifted(bits, _LAST_SHIFT)
    # The noise that wins comes from uniforms near 1. Float32 resolves those only as their distance from 1.
    distance = (_shifted(~bits, 12).float() + 0.5) * 2.0**-52
    return -torch.log(-torch.log1p(-distance.clamp(max=1 - 2.0**-24)))


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)


def _shifted(bits: Tensor, shift: int) -> Tensor:
    """A logical right shift. PyTorch's `>>` on int64 copies the sign bit."""
    return (bits >> shift) & ((1 << 64 - shift) - 1)
