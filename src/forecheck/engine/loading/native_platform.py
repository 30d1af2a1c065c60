"""The native backend as a platform."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from forecheck import checks, machine
from forecheck.backends.cache_spec import PREFILL_ROWS, CacheSpec
from forecheck.backends.costs import CostModel, Slowdown
from forecheck.backends.disk_store import DiskStore
from forecheck.backends.kv_cache import KVCacheManager
from forecheck.backends.native import HeadChoice, NativeBackend, NativeRuntime, blaming_the_head
from forecheck.backends.prompt_cache import PromptCache, model_key
from forecheck.backends.protocol import ModelShape
from forecheck.backends.runner import ModelRunner
from forecheck.drafting.proposers.head import LoadedHead
from forecheck.drafting.shortlist import listed_tokens
from forecheck.engine.loading.platform import Platform
from forecheck.models.checkpoint import Checkpoint
from forecheck.models.heads.files import HeadFiles
from forecheck.models.layers import LayerGroup
from forecheck.models.weights import DRAFT_FORMAT, FORMATS, STORED, vocabulary_format
from forecheck.sampling.host import HostSampler

# An expert gets only a few of a pass's rows, and needs enough to hide the loading of its weights.
_EXPERT_PREFILL_ROWS = 256

_log = logging.getLogger("forecheck")


class CacheOptions(NamedTuple):
    """What only the native backend offers."""

    kv_cache_dtype: str | None = None
    disk: DiskStore | None = None


class NativePlatform(Platform):
    def __init__(self, target: Checkpoint, weights: str | None, threads: int, cache: CacheOptions) -> None:
        self._runtime, self._disk = NativeRuntime(threads, cache.kv_cache_dtype or "f16"), cache.disk
        self.backend, self.device, self.kernel_path = "native", "cpu", self._runtime.kernel_path
        self.weights = _target_weights(target, weights)
        self._asked = weights
        self.sampler, self.supports_batching, self.supports_page_sharing = HostSampler, True, True
        savings = {STORED: ["a file with fewer bits per weight"], "q4_0": []}
        self.savings = savings.get(self.weights, ["q4_0 weights"])
        self._pace = Slowdown()

    def shape_of(self, checkpoint: Checkpoint) -> ModelShape:
        return checkpoint.architecture

    def draft_weights(self, draft: Checkpoint | HeadFiles) -> str:
        """A file that has as few bits already would lose by a second rounding, and gain next to nothing."""
        return DRAFT_FORMAT if (draft.gguf_format or "f32").startswith(("q6", "q8", "f", "bf")) else STORED

    def available_memory(self) -> int:
        return machine.available_memory()

    def weight_bytes(self, checkpoint: Checkpoint, weights: str) -> int:
        return self._runtime.weight_bytes(checkpoint, weights)

    def cache_spec(self, checkpoint: Checkpoint) -> CacheSpec:
        architecture = checkpoint.architecture
        rows = _EXPERT_PREFILL_ROWS if architecture.has_experts else PREFILL_ROWS
        return CacheSpec(self._stored(architecture.layer_groups), rows)

    def head_spec(self, choice: HeadChoice) -> CacheSpec:
        return CacheSpec(self._stored(choice.head.layer_groups))

    def load(self, checkpoint: Checkpoint, weights: str) -> ModelRunner:
        return self._load(checkpoint, weights, self.cache_spec(checkpoint))[0]

    def choose_head(self, files: HeadFiles, target: Checkpoint) -> HeadChoice:
        weights = "f32" if self._asked == "f32" else self.draft_weights(files)
        return HeadChoice(files, files.head_of(target.architecture), weights)

    def head_bytes(self, choice: HeadChoice) -> int:
        head, size, packed_as = choice.head, self._runtime.packed_bytes, choice.priced_as
        # An exact head loads any copies that it has of the target's tables.
        copies = 2 * head.target.vocab_size * head.width if choice.is_exact and head.may_copy_tables else 0
        return size(head.parameters - head.own_tables, packed_as) + size(
            head.own_tables + copies, vocabulary_format(packed_as)
        )

    def load_with_head(self, target: Checkpoint, choice: HeadChoice) -> tuple[ModelRunner, LoadedHead]:
        head = choice.head
        listed = listed_tokens(head.outputs) if head.takes_shortlist and not choice.is_exact else head.outputs
        row_bytes = self._runtime.packed_bytes(head.active_parameters + listed * head.width, choice.priced_as)
        costs = CostModel(self.head_spec(choice), row_bytes, self._pace)
        spec = self.cache_spec(target).with_groups(costs.spec.groups)
        runner, backend = self._load(target, self.weights, spec, choice)
        return runner, LoadedHead(head, backend, costs, listed < head.outputs)

    def _stored(self, groups: Iterable[LayerGroup]) -> list[LayerGroup]:
        return [group.stored_as(self._runtime.kv_cache_dtype) for group in groups]

    def _load(
        self, model: Checkpoint, weights: str, spec: CacheSpec, head: HeadChoice | None = None
    ) -> tuple[ModelRunner, NativeBackend]:
        key, disk = self._disk and self._key(model, weights, head), None
        backend = self._runtime.load(model, weights, head)
        if self._disk and key and key == self._key(model, weights, head):
            disk = PromptCache(self._disk, key, backend, spec)
        elif self._disk:
            _log.warning("%s changed while it was loading, so it does not use the prompt cache.", model.name)
        architecture = model.architecture
        row_bytes = self.weight_bytes(model, weights) * architecture.active_parameters / architecture.parameters
        kv_cache = KVCacheManager(backend, spec, model.end_tokens, disk)
        return ModelRunner(backend, kv_cache, CostModel(spec, row_bytes, self._pace), supports_trees=True), backend

    def _key(self, model: Checkpoint, weights: str, head: HeadChoice | None) -> str | None:
        with blaming_the_head():
            tensors = list(head.files.tensors()) if head else []
        settings = self.kernel_path, self._runtime.kv_cache_dtype, weights, model.raw_config
        return model_key([*model.tensors(), *tensors], *settings, head and (head.weights, head.files.raw_config))


def _target_weights(target: Checkpoint, asked: str | None) -> str:
    if target.gguf_format is None:
        return checks.choice("weights", "q8_0" if asked is None else asked, FORMATS)
    if asked not in (None, target.gguf_format):
        checks.choice("weights", asked, FORMATS)
        _log.warning(
            "weights=%s does not apply to %s, which runs as stored, in %s.", asked, target.name, target.gguf_format
        )
    return STORED
