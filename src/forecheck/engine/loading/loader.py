"""Loads a target with one draft: a model, a head or none."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from forecheck.backends.kv_cache import KVCacheManager
from forecheck.backends.native import HeadError
from forecheck.backends.runner import ModelRunner
from forecheck.drafting.proposers.head import LoadedHead
from forecheck.engine.loading.fit import Fit, ModelFootprint, fit_memory
from forecheck.engine.loading.native_platform import NativePlatform
from forecheck.engine.loading.platform import Platform
from forecheck.errors import ModelError
from forecheck.models.checkpoint import Checkpoint
from forecheck.models.heads.files import HeadFiles
from forecheck.models.weights import STORED
from forecheck.text.translation import Translator
from forecheck.text.vocabulary import have_same_ids

_log = logging.getLogger("forecheck")


@dataclass(frozen=True)
class Draft:
    checkpoint: Checkpoint
    runner: ModelRunner
    context: int
    translator: Translator | None  # if its tokenizer differs from the target's


class Loaded(NamedTuple):
    target: ModelRunner
    fit: Fit
    drafter: ModelFootprint | None = None
    draft: Draft | None = None
    head: LoadedHead | None = None


@dataclass
class Loader:
    """A draft that is refused has cost no loading of the target."""

    platform: Platform
    target: Checkpoint
    context: int | None
    budget: int | None
    announces: bool  # whether a draft's download is to be announced
    is_hopeless: bool = False  # whether the target itself has failed, so that no other draft would help

    def plan_memory(self, *drafts: ModelFootprint) -> Fit:
        return fit_memory(self.platform, [self.footprint(self.target), *drafts], self.context, self.budget)

    def footprint(self, model: Checkpoint | HeadFiles) -> ModelFootprint:
        """The target, or a draft that suits it. It fetches no weights."""
        platform, target = self.platform, self.target
        if isinstance(model, HeadFiles):
            assert isinstance(platform, NativePlatform)
            choice = platform.choose_head(model, target)
            size, spec = platform.head_bytes(choice), platform.head_spec(choice)
            return ModelFootprint(
                model.name, format_name(model, choice.weights), size, spec, target.architecture.context
            )
        is_target, context = model.path.samefile(target.path), platform.shape_of(model).context
        weights = platform.weights if is_target else platform.draft_weights(model)
        size = 0 if is_target and model is not target else platform.weight_bytes(model, weights)
        return ModelFootprint(model.name, format_name(model, weights), size, platform.cache_spec(model), context)

    def load(self, draft: Checkpoint | HeadFiles | None) -> Loaded:
        is_itself = isinstance(draft, Checkpoint) and draft.path.samefile(self.target.path)
        if is_itself and isinstance(self.platform, NativePlatform) and (open_head := self.target.own_head()):
            draft = open_head()
        if isinstance(draft, HeadFiles):
            return self._with_head(draft)
        return self._with_model(draft) if draft else Loaded(self._alone(), self.plan_memory())

    @contextmanager
    def _loading_target(self) -> Iterator[None]:
        try:
            yield
        except HeadError as cause:
            raise ModelError(str(cause)) from cause.__cause__
        except ModelError:
            self.is_hopeless = True
            raise

    def _alone(self) -> ModelRunner:
        with self._loading_target():
            return self.platform.load(self.target, self.platform.weights)

    def _with_model(self, found: Checkpoint) -> Loaded:
        platform, target = self.platform, self.target
        is_target = found.path.samefile(target.path)
        fit = self.plan_memory(footprint := self.footprint(found))
        self._announce(found, platform.shape_of(found).parameters)
        own, runner = None if is_target else platform.load(found, platform.draft_weights(found)), self._alone()
        if not own:  # A model that drafts for itself shares its weights, but not its cache or its timings.
            kv_cache = KVCacheManager(runner.backend, runner.kv_cache.spec, target.end_tokens)
            own = runner._replace(kv_cache=kv_cache, costs=copy.deepcopy(runner.costs))
        translator = None
        if not have_same_ids(target.tokenizer, found.tokenizer):
            translator = Translator(
                target.tokenizer, runner.backend.vocab_size, found.tokenizer, own.backend.vocab_size
            )
        return Loaded(runner, fit, footprint, Draft(found, own, footprint.context, translator))

    def _with_head(self, files: HeadFiles) -> Loaded:
        assert isinstance(self.platform, NativePlatform)
        choice = self.platform.choose_head(files, self.target)
        fit = self.plan_memory(footprint := self.footprint(files))
        self._announce(files, choice.head.parameters)
        with self._loading_target():
            runner, head = self.platform.load_with_head(self.target, choice)
        return Loaded(runner, fit, footprint, head=head)

    def _announce(self, draft: Checkpoint | HeadFiles, parameters: int) -> None:
        if self.announces and draft.lacks_weights():
            dtype = draft.raw_config.get("dtype") or draft.raw_config.get("torch_dtype")
            size = parameters * (2 if dtype in ("bfloat16", "float16") else 4)
            amount = "about" if isinstance(draft, Checkpoint) else "at least"  # A head may come with copies of tables.
            _log.warning(
                "Downloading the draft %s, %s %d MB. This happens once.", draft.name, amount, round(size / 1e6, -1)
            )


def format_name(model: Checkpoint | HeadFiles, weights: str) -> str:
    return str(model.gguf_format) if weights == STORED else weights
