"""Chooses and loads an engine's models. Every check that can be made before fetching weights is made before."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from forecheck import checks, machine, system
from forecheck.backends.disk_store import DiskStore
from forecheck.backends.kv_cache import KVCacheManager
from forecheck.backends.native import KV_CACHE_DTYPES, MAX_THREADS
from forecheck.backends.protocol import ModelShape
from forecheck.backends.runner import ModelRunner
from forecheck.backends.streaming import StreamedBackend
from forecheck.checkpoints.stored_sampling import refuse_unsupported
from forecheck.drafting.answer_index import AnswerIndexes
from forecheck.drafting.known_drafts import TOO_SMALL_FOR_A_DRAFT
from forecheck.drafting.planner import ClientStatsBySalt
from forecheck.drafting.proposers.draft_model import LoadedDraft
from forecheck.drafting.proposers.head import LoadedHead
from forecheck.engine.loading.backend_choice import BackendChoice, choose_platform, gpu_failure_note
from forecheck.engine.loading.draft_search import draft_candidates
from forecheck.engine.loading.loader import Loader, LoadResult, format_name
from forecheck.engine.loading.memory_limit import within_memory_limit
from forecheck.engine.loading.memory_plan import MemoryLimits
from forecheck.engine.loading.native_platform import CacheOptions, NativePlatform
from forecheck.engine.loading.platform import Platform
from forecheck.engine.loading.pooling_plan import PoolingPlan, plan_pooling
from forecheck.engine.options import check_options
from forecheck.engine.results import EngineInfo
from forecheck.engine.vision.encoder import ImageEncoder
from forecheck.errors import ContextLimitError, ModelError, OptionError
from forecheck.models.checkpoint import Checkpoint, open_checkpoint, open_draft
from forecheck.models.heads.files import HeadFiles
from forecheck.sampling.sampler import Sampler
from forecheck.text.chat.template_sources import template_source

ModelName = str | os.PathLike[str]
Lora = ModelName | Sequence[ModelName] | Mapping[str, float] | Mapping[Path, float]

_MAX_LORA_SCALE = 1000

_Used = TypeVar("_Used")
_log = logging.getLogger("forecheck")


@dataclass(frozen=True)
class Models:
    """What an engine has loaded, and the state that its requests share."""

    checkpoint: Checkpoint
    target: ModelRunner
    draft: LoadedDraft | None
    head: LoadedHead | None
    image_encoder: ImageEncoder | None  # set if the model can see
    answer_index: AnswerIndexes | None  # earlier answers, for `shared_lookup`
    sampler: type[Sampler]
    supports_batching: bool
    supports_page_sharing: bool
    cache_budget: int  # bytes
    parameters: int
    weight_bytes: int
    info: EngineInfo
    client_stats: ClientStatsBySalt = field(default_factory=ClientStatsBySalt)

    @property
    def kv_caches(self) -> list[KVCacheManager]:
        return [self.target.kv_cache, self.draft.runner.kv_cache] if self.draft else [self.target.kv_cache]


def cache_options(kv_cache_dtype: str | None, prompt_cache: ModelName | None, prompt_cache_gb: float) -> CacheOptions:
    dtype = None if kv_cache_dtype is None else checks.choice("kv_cache_dtype", kv_cache_dtype, KV_CACHE_DTYPES)
    budget = _to_bytes("prompt_cache_gb", prompt_cache_gb)
    if prompt_cache is None:
        return CacheOptions(dtype)
    folder = os.path.expanduser(check_name("prompt_cache", prompt_cache, "a folder"))  # noqa: PTH111 - Path's raises.
    return CacheOptions(dtype, DiskStore(Path(folder).absolute(), budget))


def memory_limits(context: int | None, cache_gb: float | None, memory_gb: float | None) -> MemoryLimits:
    return MemoryLimits(
        None if context is None else checks.integer("context", context, 2),
        None if cache_gb is None else _to_bytes("cache_gb", cache_gb),
        None if memory_gb is None else _to_bytes("memory_gb", memory_gb),
    )


def _to_bytes(argument: str, gigabytes: float) -> int:
    return int(checks.number(argument, gigabytes, 0, 1e6, above_low=True) * 1e9)


@within_memory_limit()
def load_models(
    model: ModelName,
    draft: ModelName | None,
    weights: str | None,
    backend: str,
    device: str | None,
    threads: int | None,
    limits: MemoryLimits,
    shared_lookup: bool,
    chat_template: str | None,
    cache: CacheOptions,
    lora: Lora | None,
    mmproj: ModelName | None,
) -> Models | PoolingPlan:
    """Loads a language model. For an embedding model or a reranker, it only makes the plan."""
    answer_index = AnswerIndexes() if checks.boolean("shared_lookup", shared_lookup) else None
    threads = machine.default_threads() if threads is None else checks.integer("threads", threads, 1, MAX_THREADS)
    is_auto = is_auto_draft(draft)
    if chat_template is not None and not (isinstance(chat_template, str) and chat_template.strip()):
        raise checks.invalid_value("chat_template", "the text of a Jinja or Go template", chat_template)
    template = chat_template and template_source(chat_template)
    adapters = _check_lora(lora)
    target = open_checkpoint(check_name("model", model), check_mmproj(mmproj)).for_context(limits.context)
    for name, scale in adapters:
        target = target.with_adapter(name, scale)
    if len(names := [each.name for each in target.adapters]) > len(set(names)):
        raise OptionError(
            f"An adapter is named twice among {', '.join(names)}. Name it once, with a scale.", param="lora"
        )
    if target.pooling:
        return plan_pooling(target, target.pooling, weights, threads, limits)
    if len(target.adapter_templates) > 1 and not template:
        raise OptionError(f"{' and '.join(names)} differ in their chat templates. Choose one with --chat-template.")
    target = target.with_chat_template(template) if template else target
    named_draft = None if draft is None or is_auto else open_draft(check_name("draft", draft))
    models, head = models_and_head(target, named_draft)
    choice = choose_platform(models, head, backend, device, weights, threads, limits, cache)
    check_sampling_defaults(target, shape := choice.platform.shape_of(target))
    check_context(target, shape, limits.context)

    def load(platform: Platform) -> tuple[LoadResult, list[str]]:
        loader = Loader(platform, target, limits, is_auto)
        loader.plan_memory()
        loaded, reasons = first_usable_draft(loader, loader.load) if is_auto else (None, [])
        return loaded or loader.load(named_draft), reasons

    free_bytes = machine.available_memory()
    choice, (loaded, reasons) = _load_or_fall_back(choice, models, load)
    runner, plan, draft_footprint, loaded_draft, loaded_head = loaded
    platform, shape = choice.platform, choice.platform.shape_of(target)
    info = EngineInfo(
        model=target.name,
        weights=format_name(target, platform.weights),
        lora={each.name: each.scale for each in target.adapters},
        backend=platform.backend,
        backend_note=choice.note,
        device=platform.device,
        kernel_path=platform.kernel_path,
        threads=threads,
        context=plan.context,
        vocab_size=shape.vocab_size,
        has_chat_template=target.has_chat_template,
        draft=draft_footprint.name if draft_footprint else None,
        draft_weights=draft_footprint.format if draft_footprint else None,
        draft_head=loaded_head.head.kind if loaded_head else None,
        draft_note=None if draft_footprint else " ".join(reasons) or None,
        streaming=runner.backend.info if isinstance(runner.backend, StreamedBackend) else None,
    )
    if info.streaming:
        system.trim_heap()  # What building a tokenizer has left behind would otherwise count against the budget.
    if info.streaming and (limits.total_bytes or free_bytes) >= free_bytes:
        _log.warning("%s does not fit in the free memory, so it is streamed from disk, which is slower.", info.model)
    if set(reasons) - {TOO_SMALL_FOR_A_DRAFT}:  # A draft was wanted, and failed.
        _log.warning("Drafting %s. %s", f"with {info.draft}" if info.draft else "by lookup alone", " ".join(reasons))
    _log.info("Loaded %s", info)
    sharing = platform.supports_batching, platform.supports_page_sharing
    sizes = plan.cache_budget, shape.parameters, platform.weight_bytes(target, platform.weights)
    target, encoder = target.for_backend(platform.backend), None
    if target.open_tower and isinstance(platform, NativePlatform):
        encoder = ImageEncoder(target, platform.load_tower)
    networks = runner, loaded_draft, loaded_head, encoder
    return Models(target, *networks, answer_index, platform.sampler, *sharing, *sizes, info)


def _load_or_fall_back(
    choice: BackendChoice, models: list[Checkpoint], load: Callable[[Platform], tuple[LoadResult, list[str]]]
) -> tuple[BackendChoice, tuple[LoadResult, list[str]]]:
    """Loads on the chosen platform, or natively if an unasked-for GPU fails. Also returns the final choice."""
    if choice.fall_back:
        for model in models:
            model.tensors()  # A download that fails is an error on any backend, and no reason to leave the GPU.
        try:
            return choice, load(choice.platform)
        except Exception as cause:  # PyTorch, transformers and a GPU's driver raise many types.
            note = gpu_failure_note(cause)
        # The error's traceback held the weights, so they can be freed only after the `except` block.
        from forecheck.backends.torch.devices import release_memory

        release_memory()
        choice = choice.fall_back(note)
    return choice, load(choice.platform)


def first_usable_draft(
    loader: Loader, use: Callable[[Checkpoint | HeadFiles], _Used]
) -> tuple[_Used | None, list[str]]:
    """Calls `use` on each draft that "auto" finds until one works. Also returns why the earlier ones did not."""
    platform, target, reasons = loader.platform, loader.target, list[str]()
    candidates = draft_candidates(target, platform.shape_of(target), isinstance(platform, NativePlatform))
    with _collect_failure(reasons, loader):
        for open_candidate in candidates:
            with _collect_failure(reasons, loader):
                return use(open_candidate()), reasons
    return None, reasons


@contextmanager
def _collect_failure(reasons: list[str], loader: Loader) -> Iterator[None]:
    try:
        yield
    except (ModelError, OptionError) as cause:  # OptionError is for a draft that `cache_gb` has no room for.
        if loader.target_failed:
            raise
        reasons.append(str(cause))


def check_name(argument: str, value: object, wanted: str = "a Hub id, a folder or a GGUF file") -> str:
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(name, str) or not name or "\0" in name:
        raise checks.invalid_value(argument, wanted, value)
    return name


def check_mmproj(mmproj: ModelName | None) -> str | None:
    return None if mmproj is None else check_name("mmproj", mmproj, "a GGUF file")


def _check_lora(lora: Lora | None) -> list[tuple[str, float]]:
    if lora is None:
        return []
    names = lora if isinstance(lora, list | tuple) else [lora]
    pairs = lora.items() if isinstance(lora, Mapping) else [(name, 1) for name in names]
    with checks.argument("lora"):
        return [
            (check_name("lora", name), checks.number("An adapter's scale", scale, -_MAX_LORA_SCALE, _MAX_LORA_SCALE))
            for name, scale in pairs
        ]


def is_auto_draft(draft: object) -> bool:
    return isinstance(draft, str) and draft == "auto"


def models_and_head(
    target: Checkpoint, draft: Checkpoint | HeadFiles | None
) -> tuple[list[Checkpoint], HeadFiles | None]:
    if isinstance(draft, Checkpoint) and draft.pooling:
        raise ModelError(f"{draft.name} writes no text, so it cannot be a draft. Name a small language model.")
    return ([target, draft], None) if isinstance(draft, Checkpoint) else ([target], draft)


def check_context(checkpoint: Checkpoint, shape: ModelShape, context: int | None) -> None:
    try:
        if context is not None:
            checks.integer(f"For {checkpoint.name}, context", context, 2, shape.context)
    except OptionError as error:
        if checks.is_whole(context) and context > shape.context:
            raise ContextLimitError(str(error), shape.context) from None
        raise


def check_sampling_defaults(checkpoint: Checkpoint, shape: ModelShape) -> None:
    refuse_unsupported(checkpoint.name, checkpoint.unsupported_sampling)
    try:
        check_options({}, checkpoint.sampling_defaults, shape.vocab_size)
    except OptionError as cause:
        source = "sampling metadata or parameters" if checkpoint.gguf_format else "generation_config.json"
        raise ModelError(f"Correct the {source} of {checkpoint.name}: {cause}") from None
