"""Loads a target with one draft: a model, a head or none."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from forecheck.backends.kv_cache import KVCacheManager
from forecheck.backends.native import HeadError
from forecheck.backends.runner import ModelRunner
from forecheck.backends.streaming import StreamingPlan
from forecheck.drafting.proposers.draft_model import LoadedDraft
from forecheck.drafting.proposers.head import LoadedHead
from forecheck.engine.loading.background import load_in_background
from forecheck.engine.loading.memory_plan import (
    CacheTooLargeError,
    DoesNotFitError,
    MemoryLimits,
    MemoryPlan,
    ModelFootprint,
    plan_memory,
    usable_memory,
)
from forecheck.engine.loading.native_platform import NativePlatform
from forecheck.engine.loading.platform import Platform
from forecheck.engine.loading.streaming_plan import plan_streaming, require_draft_to_pay
from forecheck.errors import ModelError
from forecheck.models.checkpoint import Checkpoint
from forecheck.models.heads.files import HeadFiles
from forecheck.models.weights import STORED
from forecheck.text.translation import Translator
from forecheck.text.vocabulary import have_same_ids

_log = logging.getLogger("forecheck")


class LoadResult(NamedTuple):
    target: ModelRunner
    plan: MemoryPlan
    draft_footprint: ModelFootprint | None = None
    draft: LoadedDraft | None = None
    head: LoadedHead | None = None


@dataclass
class Loader:
    """Checks the draft before it loads the target, so that refusing a draft never wastes a load of the target."""

    platform: Platform
    target: Checkpoint
    limits: MemoryLimits
    is_draft_optional: bool = False  # as it is under `draft="auto"`
    target_failed: bool = False  # If so, no other draft would help.

    def plan_memory(self, draft: ModelFootprint | None = None, has_head: bool = False) -> MemoryPlan:
        """Plans to stream the target only if it does not fit. An optional draft is never the reason for that."""
        platform, target = self.platform, self.footprint(self.target)
        models = [target, draft] if draft else [target]
        try:
            return plan_memory(platform, models, self.limits, usable_memory(platform, self.limits))
        except (DoesNotFitError, CacheTooLargeError) as error:
            # Beside no `memory_gb`, a `cache_gb` that displaces weights is more likely a mistake than a choice.
            is_mistake = isinstance(error, CacheTooLargeError) and self.limits.total_bytes is None
            if is_mistake or not isinstance(platform, NativePlatform):
                raise
            if draft and self.is_draft_optional and not self.plan_memory().streaming:
                raise
        plan = plan_streaming(platform, self.target.architecture, models, self.limits, has_head)
        if draft and plan.streaming and self.is_draft_optional:
            require_draft_to_pay(target, draft, plan.streaming)
        return plan

    def footprint(self, model: Checkpoint | HeadFiles) -> ModelFootprint:
        """The footprint of the target, or of a draft, which is refused if unsuitable. No weights are fetched."""
        platform, target = self.platform, self.target
        if isinstance(model, HeadFiles):
            assert isinstance(platform, NativePlatform)
            selected = platform.choose_head(model, target)
            size, spec = platform.head_bytes(selected), platform.head_cache_spec(selected)
            context = target.architecture.context
            return ModelFootprint(model.name, format_name(model, selected.weights), size, spec, context)
        is_target, context = self._is_target(model), platform.shape_of(model).context
        weights = platform.weights if is_target else platform.draft_weights(model)
        size = 0 if is_target and model is not target else platform.weight_bytes(model, weights)
        return ModelFootprint(model.name, format_name(model, weights), size, platform.cache_spec(model), context)

    def load(self, draft: Checkpoint | HeadFiles | None) -> LoadResult:
        is_itself = isinstance(draft, Checkpoint) and self._is_target(draft)
        if is_itself and isinstance(self.platform, NativePlatform) and (open_head := self.target.builtin_head()):
            draft = open_head()
        if isinstance(draft, HeadFiles):
            return self._load_with_head(draft)
        if draft:
            return self._load_with_model(draft)
        plan = self.plan_memory()
        return LoadResult(self._load_target(plan.streaming), plan)

    def _is_target(self, model: Checkpoint) -> bool:
        """The target's base counts as the target too, since it guesses better with the target's adapters."""
        if not {each.name for each in model.adapters} <= {each.name for each in self.target.adapters}:
            return False
        with suppress(OSError):  # A file that has vanished is reported when it is read.
            return model.path.samefile(self.target.path)
        return model is self.target

    @contextmanager
    def _loading_target(self) -> Iterator[None]:
        try:
            yield
        except HeadError as cause:
            raise ModelError(str(cause)) from cause.__cause__
        except ModelError:
            self.target_failed = True
            raise

    def _load_target(self, streaming: StreamingPlan | None) -> ModelRunner:
        with self._loading_target():
            if isinstance(self.platform, NativePlatform):
                return self.platform.load(self.target, self.platform.weights, streaming)
            return self.platform.load(self.target, self.platform.weights)

    def _load_with_model(self, draft: Checkpoint) -> LoadResult:
        platform, target = self.platform, self.target
        is_target = self._is_target(draft)
        plan = self.plan_memory(footprint := self.footprint(draft))
        self._announce_download(draft, platform.shape_of(draft).parameters)
        draft_runner, fill = None, None
        if self.is_draft_optional and isinstance(platform, NativePlatform) and not is_target:
            draft_runner, fill = platform.load_unfilled(draft, platform.draft_weights(draft))
        elif not is_target:
            draft_runner = platform.load(draft, platform.draft_weights(draft))
        streaming = plan.streaming
        if streaming and draft_runner:
            streaming = streaming._replace(draft_cache_bytes=draft_runner.backend.cache_bytes)
        runner = self._load_target(streaming)
        if not draft_runner:  # A model that drafts for itself shares its weights, but not its cache or its timings.
            kv_cache = KVCacheManager(runner.backend, runner.kv_cache.spec, target.end_tokens)
            draft_runner = runner._replace(kv_cache=kv_cache, costs=runner.costs.new_untimed())
        translator = None
        if not have_same_ids(target.tokenizer, draft.tokenizer):
            target_size, draft_size = runner.backend.vocab_size, draft_runner.backend.vocab_size
            translator = Translator(target.tokenizer, target_size, draft.tokenizer, draft_size)
        if fill:
            draft_runner = draft_runner._replace(loading=load_in_background(fill))
        return LoadResult(runner, plan, footprint, LoadedDraft(draft, draft_runner, footprint.context, translator))

    def _load_with_head(self, files: HeadFiles) -> LoadResult:
        assert isinstance(self.platform, NativePlatform)
        selected = self.platform.choose_head(files, self.target)
        plan = self.plan_memory(footprint := self.footprint(files), has_head=True)
        self._announce_download(files, selected.head.parameters)
        with self._loading_target():
            runner, head = self.platform.load_with_head(self.target, selected, plan.streaming)
        return LoadResult(runner, plan, footprint, head=head)

    def _announce_download(self, draft: Checkpoint | HeadFiles, parameters: int) -> None:
        if self.is_draft_optional and draft.needs_download():
            dtype = draft.raw_config.get("dtype") or draft.raw_config.get("torch_dtype")
            size = parameters * (2 if dtype in ("bfloat16", "float16") else 4)
            amount = "about" if isinstance(draft, Checkpoint) else "at least"  # A head may come with copies of tables.
            megabytes = round(size / 1e6, -1)
            _log.warning("Downloading the draft %s, %s %d MB. This happens once.", draft.name, amount, megabytes)


def format_name(model: Checkpoint | HeadFiles, weights: str) -> str:
    return str(model.gguf_format) if weights == STORED else weights
