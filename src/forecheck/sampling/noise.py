"""Gumbel noise that is a pure function of seed, position and token id.

So it is the same for a draft and its target, and however many rows were checked on the way.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

# SplitMix64.
STRIDE = 0x9E3779B97F4A7C15
MIXING = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # shifts and factors
LAST_SHIFT = 31


def stream_key(seed: int, position: int) -> int:
    return int.from_bytes(hashlib.blake2b(b"%x %x" % (seed, position), digest_size=8).digest(), "little")


def gumbel(seed: int, position: int, ids: NDArray[np.intp]) -> NDArray[np.float64]:
    """The noise of each id: output `id` of a SplitMix64 stream keyed by the seed and position."""
    bits = ids.astype(np.uint64)
    bits *= np.uint64(STRIDE)
    bits += np.uint64(stream_key(seed, position))
    for shift, factor in MIXING:
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(LAST_SHIFT)
    # 52 bits and a half step fit a double exactly, so the value is never 0 or 1.
    uniform = ((bits >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52
    noise: NDArray[np.float64] = -np.log(-np.log(uniform))
    return noise
