"""Chooses and loads an engine's models. Whatever can be refused is refused before weights are fetched."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from forecheck import checks, machine
from forecheck.backends.disk_store import DiskStore
from forecheck.backends.kv_cache import KVCacheManager
from forecheck.backends.native import KV_CACHE_DTYPES, MAX_THREADS
from forecheck.drafting.answer_index import AnswerIndex
from forecheck.drafting.proposers.head import LoadedHead
from forecheck.engine.loading.choice import choose_platform
from forecheck.engine.loading.finding import candidates
from forecheck.engine.loading.loader import Draft, Loader, format_name
from forecheck.engine.loading.memory_limit import within_memory_limit
from forecheck.engine.loading.on_native import CacheOptions, OnNative
from forecheck.engine.options import check_options
from forecheck.engine.results import EngineInfo
from forecheck.errors import ModelError, OptionError
from forecheck.models.checkpoint import Checkpoint, open_checkpoint, open_draft
from forecheck.sampling.sampler import Sampler
from forecheck.text.chat.named import template_source

ModelName = str | os.PathLike[str]

_log = logging.getLogger("forecheck")


@dataclass(frozen=True)
class Models:
    checkpoint: Checkpoint
    target: KVCacheManager
    draft: Draft | None
    head: LoadedHead | None
    answers: AnswerIndex | None
    sampler: type[Sampler]
    shares_passes: bool
    shares_pages: bool
    cache_budget: int  # bytes
    parameters: int
    weight_bytes: int
    info: EngineInfo

    @property
    def kv_caches(self) -> list[KVCacheManager]:
        return [self.target, self.draft.kv_cache] if self.draft else [self.target]


def cache_options(kv_cache_dtype: str | None, prompt_cache: ModelName | None, prompt_cache_gb: float) -> CacheOptions:
    dtype = None if kv_cache_dtype is None else checks.choice("kv_cache_dtype", kv_cache_dtype, KV_CACHE_DTYPES)
    budget = int(checks.number("prompt_cache_gb", prompt_cache_gb, 0, 1e6, above_low=True) * 1e9)
    if prompt_cache is None:
        return CacheOptions(dtype)
    folder = os.path.expanduser(check_name("prompt_cache", prompt_cache, "a folder"))  # noqa: PTH111 - Path's raises.
    return CacheOptions(dtype, DiskStore(Path(folder).absolute(), budget))


@within_memory_limit()
def load_models(
    model: ModelName,
    draft: ModelName | None,
    weights: str | None,
    backend: str,
    device: str | None,
    threads: int | None,
    context: int | None,
    cache_gb: float | None,
    shared_lookup: bool,
    chat_template: str | None,
    cache: CacheOptions,
) -> Models:
    answers = AnswerIndex() if checks.boolean("shared_lookup", shared_lookup) else None
    threads = machine.default_threads() if threads is None else checks.integer("threads", threads, 1, MAX_THREADS)
    context = None if context is None else checks.integer("context", context, 2)
    budget = None if cache_gb is None else int(checks.number("cache_gb", cache_gb, 0, 1e6, above_low=True) * 1e9)
    is_auto = isinstance(draft, str) and draft == "auto"
    if chat_template is not None and not (isinstance(chat_template, str) and chat_template.strip()):
        raise checks.refusal("chat_template", "the text of a Jinja template", chat_template)
    supplied = chat_template and template_source(chat_template)
    target = open_checkpoint(check_name("model", model))
    target = replace(target, chat_template=supplied, tool_template=None) if supplied else target
    named = None if draft is None or is_auto else open_draft(check_name("draft", draft))
    models, head = ([target, named], None) if isinstance(named, Checkpoint) else ([target], named)
    platform, backend_note = choose_platform(models, head, backend, device, weights, threads, context, cache)
    outline = platform.outline(target)
    check_defaults(target, outline.vocab_size)
    if context is not None:
        checks.integer("For this model, context", context, 2, outline.context)

    loader, loaded, reasons = Loader(platform, target, context, budget, is_auto), None, list[str]()
    loader.fit()
    openings = candidates(target, outline, isinstance(platform, OnNative)) if is_auto else ()
    with _noting(reasons, loader):
        for opening in openings:
            with _noting(reasons, loader):
                loaded = loader.load(opening())
                break
    kv_cache, fit, drafting, drafter, loaded_head = loaded or loader.load(named)

    info = EngineInfo(
        model=target.name,
        weights=format_name(target, platform.weights),
        backend=platform.backend,
        backend_note=backend_note,
        device=platform.device,
        kernel_path=platform.kernel_path,
        threads=threads,
        context=fit.context,
        vocab_size=outline.vocab_size,
        has_chat_template=target.chat_template is not None,
        draft=drafting.name if drafting else None,
        draft_weights=drafting.format if drafting else None,
        draft_head=loaded_head.head.kind if loaded_head else None,
        draft_note=None if drafting else " ".join(reasons) or None,
    )
    if reasons:
        _log.warning("Drafting %s. %s", f"with {info.draft}" if drafting else "by lookup alone", " ".join(reasons))
    _log.info("Loaded %s", info)
    sharing = platform.shares_passes, platform.shares_pages
    sizes = fit.cache_budget, outline.parameters, platform.weight_bytes(target, platform.weights)
    return Models(target, kv_cache, drafter, loaded_head, answers, platform.sampler, *sharing, *sizes, info)


@contextmanager
def _noting(reasons: list[str], loader: Loader) -> Iterator[None]:
    try:
        yield
    except (ModelError, OptionError) as cause:  # The second is for a draft that `cache_gb` has no room for.
        if loader.is_hopeless:
            raise
        reasons.append(str(cause))


def check_name(argument: str, value: object, wanted: str = "a Hub id, a folder or a GGUF file") -> str:
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(name, str) or not name or "\0" in name:
        raise checks.refusal(argument, wanted, value)
    return name


def check_defaults(checkpoint: Checkpoint, vocab_size: int) -> None:
    try:
        check_options({}, checkpoint.sampling_defaults, vocab_size)
    except OptionError as cause:
        place = "sampling metadata or parameters" if checkpoint.gguf_format else "generation_config.json"
        raise ModelError(f"Correct the {place} of {checkpoint.name}: {cause}") from None
