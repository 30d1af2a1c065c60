"""Chooses and loads an engine's models. Whatever can be refused is refused before weights are fetched."""

import logging
import os
from dataclasses import dataclass
from typing import NamedTuple

from forecheck import checks, machine
from forecheck.backends.native.backend import MAX_THREADS, NativeRuntime
from forecheck.backends.native.weights import FORMATS
from forecheck.checkpoints.checkpoint import Checkpoint, open_checkpoint
from forecheck.drafting.siblings import pick_sibling
from forecheck.engine.caches import Caches
from forecheck.engine.results import EngineInfo
from forecheck.errors import ModelError, OptionError
from forecheck.sampling.settings import check_sampling
from forecheck.text.vocabulary import first_difference

ModelName = str | os.PathLike[str]

_DEFAULT_WEIGHTS, _DRAFT_WEIGHTS = "q8_0", "q4_0"
_AS_STORED = "stored"
# For activations, logits and the interpreter.
_WORKING_BYTES = 200 << 20
# A model that leaves room for fewer tokens than this is taken not to fit.
_SMALLEST_CONTEXT = 512

_log = logging.getLogger("forecheck")


class _Member(NamedTuple):
    checkpoint: Checkpoint
    weights: str
    shares_weights: bool  # a draft that is the target itself

    @property
    def format(self) -> str:
        """As users know it."""
        return str(self.checkpoint.gguf_format) if self.weights == _AS_STORED else self.weights


@dataclass(frozen=True)
class Models:
    checkpoint: Checkpoint
    target: Caches
    draft: Caches | None
    draft_context: int
    info: EngineInfo


def load_models(
    model: ModelName,
    draft: ModelName | None,
    weights: str | None,
    backend_name: str,
    device: str | None,
    threads: int | None,
    context: int | None,
) -> Models:
    threads = machine.default_threads() if threads is None else checks.integer("threads", threads, 1, MAX_THREADS)
    runtime = NativeRuntime(threads)
    target = open_checkpoint(_name("model", model))
    if target.gguf_format and (backend_name == "torch" or device not in (None, "cpu")):
        raise OptionError(
            f"{target.name} is a GGUF file, which runs on the native backend and the CPU only. "
            "Leave out backend and device, or use the model's safetensors."
        )
    checks.choice("backend", backend_name, ["auto", "native"])
    checks.choice("device", "cpu" if device is None else device, ["cpu"])
    weights = _target_weights(target, weights)
    _check_defaults(target)
    if context is not None:
        context = checks.integer("For this model, context", context, 2, target.config.context)

    members = [_Member(target, weights, shares_weights=False)]
    fitted = _fit_context(runtime, members, context)

    draft_backend, draft_note = None, None
    if draft is not None:
        is_auto = isinstance(draft, str) and draft == "auto"
        try:
            helper = _open_draft(pick_sibling(target) if is_auto else _name("draft", draft), target, weights)
            fitted_with_draft = _fit_context(runtime, [*members, helper], context)
            draft_backend = None if helper.shares_weights else runtime.load(helper.checkpoint, helper.weights)
            members, fitted = [*members, helper], fitted_with_draft
        except ModelError as cause:
            if not is_auto:
                raise
            draft_note = str(cause)
    backend = runtime.load(target, weights)

    drafting = members[1] if len(members) > 1 else None
    info = EngineInfo(
        model=target.name,
        weights=members[0].format,
        backend="native",
        kernel_path=runtime.kernel_path,
        threads=threads,
        context=fitted,
        has_chat_template=target.chat_template is not None,
        draft=drafting.checkpoint.name if drafting else None,
        draft_weights=drafting.format if drafting else None,
        draft_note=draft_note,
    )
    if draft_note:
        _log.warning("Drafting by lookup alone. %s", draft_note)
    _log.info("Loaded %s", info)
    if drafting is None:
        return Models(target, Caches(backend), None, 0, info)
    return Models(target, Caches(backend), Caches(draft_backend or backend), drafting.checkpoint.config.context, info)


def _name(argument: str, value: object) -> str:
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(name, str) or not name or "\0" in name:
        raise checks.refusal(argument, "a Hub id, a folder or a GGUF file", value)
    return name


def _target_weights(target: Checkpoint, asked: str | None) -> str:
    if target.gguf_format is None:
        return checks.choice("weights", _DEFAULT_WEIGHTS if asked is None else asked, FORMATS)
    if asked not in (None, target.gguf_format):
        checks.choice("weights", asked, FORMATS)
        _log.warning("weights=%s does not apply: %s runs as stored, in %s.", asked, target.name, target.gguf_format)
    return _AS_STORED


def _check_defaults(checkpoint: Checkpoint) -> None:
    try:
        check_sampling(checkpoint.sampling_defaults, checkpoint.config.vocab_size)
    except OptionError as cause:
        place = "sampling metadata" if checkpoint.gguf_format else "generation_config.json"
        raise ModelError(f"Correct the {place} of {checkpoint.name}: {cause}") from None


def _open_draft(name: str, target: Checkpoint, target_weights: str) -> _Member:
    draft = open_checkpoint(name)
    if draft.path.samefile(target.path):
        return _Member(draft, target_weights, shares_weights=True)
    if difference := first_difference(target.tokenizer, draft.tokenizer):
        raise ModelError(
            f"{name} cannot draft for {target.name}, because its tokenizer differs: {difference}. "
            "Use a smaller model of the same family, or no draft."
        )
    return _Member(draft, _DRAFT_WEIGHTS, shares_weights=False)


def _fit_context(runtime: NativeRuntime, members: list[_Member], context: int | None) -> int:
    """The context asked for, or else the target's own as far as memory allows."""
    target, weights, _ = members[0]
    packed = (runtime.weight_bytes(model, packed_as) for model, packed_as, shared in members if not shared)
    fixed = _WORKING_BYTES + sum(packed)
    per_token = sum(runtime.cache_bytes_per_token(member.checkpoint) for member in members)
    available = machine.available_memory()
    room = (available - fixed) // per_token
    wanted = context or min(_SMALLEST_CONTEXT, target.config.context)
    if room >= wanted:
        return context or min(room, target.config.context)
    remedies = {
        f"a context of at most {room}": room > 1,
        "no draft": len(members) > 1,
        "q4_0 weights": weights not in ("q4_0", _AS_STORED),
        "a file with fewer bits per weight": weights == _AS_STORED,
        "a smaller model": True,
    }
    raise ModelError(
        f"{' with '.join(member.checkpoint.name for member in members)} needs "
        f"{(fixed + wanted * per_token) / 1e9:.1f} GB of memory as {members[0].format} at a context of {wanted}, but "
        f"{available / 1e9:.1f} GB is available. Use {', or '.join(filter(remedies.get, remedies))}."
    )
