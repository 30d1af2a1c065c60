"""Gumbel noise that is a pure function of seed, position and token id.

So it is the same for a draft and its target, and however many rows were checked on the way.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray


def gumbel(seed: int, position: int, ids: NDArray[np.intp]) -> NDArray[np.float64]:
    """The noise of each id: output `id` of a SplitMix64 stream keyed by the seed and position."""
    digest = hashlib.blake2b(b"%x %x" % (seed, position), digest_size=8).digest()
    bits = ids.astype(np.uint64)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits += np.uint64(int.from_bytes(digest, "little"))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    # 52 bits and a half step fit a double exactly, so the value is never 0 or 1.
    uniform = ((bits >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52
    noise: NDArray[np.float64] = -np.log(-np.log(uniform))
    return noise
