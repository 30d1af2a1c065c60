"""Keys the Gumbel noise, so that it is a pure function of seed, position and token id.

A draft model and its target therefore add the same noise, and a sample does not depend on how many rows were verified.
"""

import hashlib


def stream_key(seed: int, position: int) -> int:
    """The key of a SplitMix64 stream, whose output number `id` is the noise of that token id."""
    return int.from_bytes(hashlib.blake2b(b"%x %x" % (seed, position), digest_size=8).digest(), "little")
