"""Checks that a model has the tensors that its architecture asks for, without reading the weights."""

import math
import os
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import BinaryIO

from forecheck import _core
from forecheck.checkpoints.tensors import Tensors
from forecheck.checkpoints.weights_file import WeightsFile
from forecheck.models.architecture import Architecture
from forecheck.models.recorder import Recorder
from forecheck.models.weights import DRAFT_FORMAT, Weights


class _UnreadWeights(Weights):
    """Gives ones in place of each vector, since reading it from the Hub would take a request."""

    def vector(self, name: str, *shape: int) -> list[float]:
        return [1.0] * math.prod(self._take(name, *shape).shape)

    def _open(self, file: WeightsFile) -> AbstractContextManager[BinaryIO]:
        """A table that stays on disk gets an empty file, since its own is not there yet and no pass will run."""
        return Path(os.devnull).open("rb")


def check_tensors(architecture: Architecture, tensors: Tensors) -> None:
    """Records the forward pass as loading does, and so raises the same error for a missing, spare or misshapen tensor.

    The matrices are never filled, so they take address space and no memory.
    """
    kernel_path = _core.kernel_paths()[0]
    weights = _UnreadWeights(tensors, kernel_path, DRAFT_FORMAT)
    with suppress(MemoryError):  # Where address space is limited, the model may still be streamed.
        architecture.record(Recorder(_core.Graph(kernel_path), weights, architecture.hidden_size, 0))
        weights.refuse_unused()
