"""The types in which a GGUF file stores tensors: their sizes, and how to decode them."""

import math
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from forecheck import _core


class TensorType(NamedTuple):
    name: str
    block_values: int
    block_bytes: int

    def stored_bytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // self.block_values * self.block_bytes

    def decode(self, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Dequantises stored rows. A corrupt scale gives NaN or infinity, for the caller to report."""
        if self in _DECODED_BY_THE_CORE.values():
            return _core.dequantise(rows, self.name.lower(), rows.shape[1] // self.block_bytes * self.block_values)
        with np.errstate(all="ignore"):
            return gguf.dequantize(rows, gguf.GGMLQuantizationType[self.name])


# The `gguf` package cannot decode these. The last two come from PrismML's fork of llama.cpp.
_DECODED_BY_THE_CORE = {
    41: TensorType("Q1_0", 128, 18),
    42: TensorType("Q2_0", 64, 18),
    142: TensorType("PQ2_0", 128, 34),
    143: TensorType("PTQ1_0", 128, 28),
}
TYPES_BY_NUMBER = {int(kind): TensorType(kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
TYPES_BY_NUMBER |= _DECODED_BY_THE_CORE
# By the lower-case names that the core uses.
TYPES_BY_FORMAT = {kind.name.lower(): kind for kind in TYPES_BY_NUMBER.values()}
