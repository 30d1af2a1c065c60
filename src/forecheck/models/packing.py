"""Fills a packed matrix, or a part of one, from a checkpoint's tensors."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from forecheck import machine
from forecheck._core import Matrix, formats, interleave_memory
from forecheck.checkpoints.tensors import Tensor
from forecheck.errors import ModelError

# Each expert's rows are padded to a multiple of this number, and a streamed matrix is divided at one.
ROW_PADDING = 32
# The formats that the core decodes itself. Any other is decoded to f32 in Python first.
_SOURCE_FORMATS = tuple(name for name, _, is_decoded, _ in formats() if is_decoded)


class MatrixSource:
    """The tensors whose rows make up one matrix. Each is followed by `padding` unused rows."""

    def __init__(self, tensors: Sequence[Tensor], packed_as: str, padding: int = 0) -> None:
        self.tensors, self.packed_as, self.columns = tensors, packed_as, tensors[0].shape[1]
        *self.first_rows, self.rows = itertools.accumulate((each.shape[0] + padding for each in tensors), initial=0)

    @property
    def row_unit(self) -> int:
        """The matrix can be read in pieces of any multiple of this many rows."""
        unit = math.lcm(ROW_PADDING, *(tensor.row_unit for tensor in self.tensors))
        is_aligned = all(first % each.row_unit == 0 for first, each in zip(self.first_rows, self.tensors, strict=True))
        return unit if is_aligned else self.rows + -self.rows % ROW_PADDING

    def read_scales(self, matrix: Matrix) -> None:
        """Gives the matrix its tensors' scales, which stay in memory even if it is streamed."""
        for first, tensor in zip(self.first_rows, self.tensors, strict=True):
            if tensor.scale != 1:
                matrix.scale_rows(first, first + tensor.shape[0], tensor.scale)

    def fill(self, matrix: Matrix, first_row: int, end_row: int) -> None:
        for index in range(bisect.bisect(self.first_rows, first_row) - 1, bisect.bisect_left(self.first_rows, end_row)):
            tensor, top = self.tensors[index], self.first_rows[index]
            start, end = max(first_row - top, 0), min(end_row - top, tensor.shape[0])
            if start < end:
                self._fill_from(matrix, top + start, tensor.row_range(start, end))

    def _fill_from(self, matrix: Matrix, first_row: int, tensor: Tensor) -> None:
        is_readable = tensor.format in (self.packed_as, *_SOURCE_FORMATS)
        for offset, rows in tensor.chunks() if is_readable else tensor.float_chunks():
            if not matrix.fill(first_row + offset, rows.view(np.uint8), tensor.format if is_readable else "f32"):
                raise ModelError(
                    f"In {tensor.path}, {tensor.name} holds NaN, infinity or a value too large for "
                    f"{self.packed_as}. The file is probably corrupt: download or copy it again."
                )


def numa_initializer() -> Callable[[], object]:
    """What a thread calls before it fills matrices. Any core may read any weight, so all NUMA nodes hold a share."""
    nodes = machine.numa_nodes()
    return lambda: len(nodes) > 1 and interleave_memory(nodes)
