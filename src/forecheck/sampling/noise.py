"""Gumbel noise that is a pure function of seed, position and token id.

A draft model and its target therefore add the same noise, and a sample does not depend on how many rows were verified.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from forecheck import _core


def stream_key(seed: int, position: int) -> int:
    return int.from_bytes(hashlib.blake2b(b"%x %x" % (seed, position), digest_size=8).digest(), "little")


def gumbel(seed: int, position: int, ids: NDArray[np.intp]) -> NDArray[np.float64]:
    """The noise of each id: output `id` of a SplitMix64 stream keyed by the seed and position."""
    return _core.gumbel(stream_key(seed, position), ids)
