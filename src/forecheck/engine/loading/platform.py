"""What loading needs to know of a backend on its device."""

from collections.abc import Sequence
from typing import Protocol

from forecheck.backends.cache_spec import CacheSpec
from forecheck.backends.protocol import ModelShape
from forecheck.backends.runner import ModelRunner
from forecheck.models.checkpoint import Checkpoint
from forecheck.sampling.sampler import Sampler


class Platform(Protocol):
    """A backend on a device, set up for one target. The target's draft runs on the same platform."""

    backend: str
    device: str
    kernel_path: str | None
    weights: str  # the format of the target's weights
    sampler: type[Sampler]
    supports_batching: bool  # whether one reading of the weights serves several sequences
    supports_page_sharing: bool  # whether sequences store a common prefix once
    memory_remedies: Sequence[str]  # options to suggest when the models do not fit

    def shape_of(self, checkpoint: Checkpoint) -> ModelShape:
        """Raises ModelError for a model that cannot run here."""

    def draft_weights(self, draft: Checkpoint) -> str: ...

    def available_memory(self) -> int: ...

    def weight_bytes(self, checkpoint: Checkpoint, weights: str) -> int: ...

    def cache_spec(self, checkpoint: Checkpoint) -> CacheSpec: ...

    def load(self, checkpoint: Checkpoint, weights: str) -> ModelRunner: ...
