"""Chooses and loads an engine's models. Whatever can be refused is refused before weights are fetched."""

import os
from dataclasses import dataclass

from forecheck import checks, machine
from forecheck.backends.native.backend import MAX_THREADS, NativeRuntime
from forecheck.backends.native.weights import FORMATS
from forecheck.checkpoints.checkpoint import Checkpoint, open_checkpoint
from forecheck.engine.caches import Caches
from forecheck.engine.results import EngineInfo
from forecheck.errors import ModelError, OptionError
from forecheck.sampling.settings import check_sampling
from forecheck.text.vocabulary import first_difference

ModelName = str | os.PathLike[str]

_DRAFT_WEIGHTS = "q4_0"
# For activations, logits and the interpreter.
_WORKING_BYTES = 200 << 20
# A model that leaves room for fewer tokens than this is taken not to fit.
_SMALLEST_CONTEXT = 512


@dataclass(frozen=True)
class Models:
    checkpoint: Checkpoint
    target: Caches
    draft: Caches | None
    draft_context: int
    info: EngineInfo


def load_models(
    model: ModelName, draft: ModelName | None, weights: str | None, threads: int | None, context: int | None
) -> Models:
    weights = checks.choice("weights", "q8_0" if weights is None else weights, FORMATS)
    threads = machine.default_threads() if threads is None else checks.integer("threads", threads, 1, MAX_THREADS)
    runtime = NativeRuntime(threads)
    target = open_checkpoint(_name("model", model))
    _check_defaults(target)
    if context is not None:
        context = checks.integer("For this model, context", context, 2, target.config.context)

    helper = None if draft in (None, "auto") else _open_draft(_name("draft", draft), target)
    drafts_for_itself = helper is not None and helper.source.folder.samefile(target.source.folder)
    draft_weights = weights if drafts_for_itself else _DRAFT_WEIGHTS
    loads = [(target, weights)] + ([(helper, draft_weights)] if helper and not drafts_for_itself else [])
    context = _fit_context(runtime, loads, [target, helper] if helper else [target], context)
    backends = [runtime.load(*load) for load in loads]

    info = EngineInfo(
        model=target.name,
        weights=weights,
        backend="native",
        kernel_path=runtime.kernel_path,
        threads=threads,
        context=context,
        has_chat_template=target.chat_template is not None,
        draft=helper.name if helper else None,
        draft_weights=draft_weights if helper else None,
        draft_note=None,
    )
    draft_caches = Caches(backends[-1]) if helper else None
    return Models(target, Caches(backends[0]), draft_caches, helper.config.context if helper else 0, info)


def _name(argument: str, value: object) -> str:
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(name, str) or not name or "\0" in name:
        raise checks.refusal(argument, "a Hub id or a folder", value)
    return name


def _check_defaults(checkpoint: Checkpoint) -> None:
    try:
        check_sampling(checkpoint.sampling_defaults, checkpoint.config.vocab_size)
    except OptionError as cause:
        raise ModelError(f"Correct the generation_config.json of {checkpoint.name}: {cause}") from None


def _open_draft(name: str, target: Checkpoint) -> Checkpoint:
    draft = open_checkpoint(name)
    if difference := first_difference(target.tokenizer, draft.tokenizer):
        raise ModelError(
            f"{name} cannot draft for {target.name}, because its tokenizer differs: {difference}. "
            "Use a smaller model of the same family, or no draft."
        )
    return draft


def _fit_context(
    runtime: NativeRuntime, loads: list[tuple[Checkpoint, str]], cached: list[Checkpoint], context: int | None
) -> int:
    """The context asked for, or else the model's own as far as memory allows."""
    target, weights = loads[0]
    fixed = _WORKING_BYTES + sum(runtime.weight_bytes(model.config, packed_as) for model, packed_as in loads)
    per_token = sum(runtime.cache_bytes_per_token(model.config) for model in cached)
    available = machine.available_memory()
    room = (available - fixed) // per_token
    wanted = context or min(_SMALLEST_CONTEXT, target.config.context)
    if room < wanted:
        remedies = ["a smaller model"] + ["no draft"] * (len(loads) > 1) + ["weights q4_0"] * (weights != "q4_0")
        remedies += [f"a context of at most {room}"] * (room > 1)
        raise ModelError(
            f"{target.name} needs {(fixed + wanted * per_token) / 1e9:.1f} GB of memory as {weights} with a "
            f"context of {wanted}, but {available / 1e9:.1f} GB is available. Use {', or '.join(remedies[::-1])}."
        )
    return context or min(room, target.config.context)
