"""Finds out how a model may be run, by comparing a few short passes with its own uncached one.

A list of names would be out of date with the next release of transformers.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from forecheck.backends.protocol import Row
from forecheck.backends.torch.backend import TorchBackend, taking_turn
from forecheck.backends.torch.blueprint import Blueprint, read_spans
from forecheck.backends.torch.cache import Span
from forecheck.backends.torch.devices import computing, matmul_epsilon, upload
from forecheck.errors import ModelError

_PREFIX, _BRANCH, _DECOYS = 4, 5, 3  # tokens
_WINDOW = 3
# Slots between a tree's root and its branch, so that whatever goes by slot and not by position goes far wrong.
_GAP = 512


def checked_backend(blueprint: Blueprint, model: PreTrainedModel, threads: int) -> TorchBackend:
    tokens = np.random.default_rng(0).integers(blueprint.vocab_size, size=_PREFIX + _BRANCH + _DECOYS).tolist()
    rounding = math.sqrt(matmul_epsilon(model.device, model.dtype))
    with _narrow_windows(model.config.get_text_config(decoder=True)):
        expected = _uncached(blueprint.name, model, tokens[:-_DECOYS], threads)[_PREFIX:]

        def error(spans: Sequence[Span], as_tree: bool) -> float:
            return _error(TorchBackend(model, spans, as_tree, threads), tokens, expected)

        windowed = read_spans(model.config)
        full = [Span()] * len(windowed)
        # Shown a chain and all of its past, the model does its own masking, so the rest is rounding.
        if (noise := error(full, as_tree=False)) > 3 * rounding or _reads_ahead(blueprint, model, threads):
            raise blueprint.cannot_roll_back()
        tolerance = 3 * noise + rounding
        # A config may name a window that its model ignores.
        has_windows = windowed != full and error(windowed, as_tree=False) <= tolerance
        supports_trees = error(windowed if has_windows else full, as_tree=True) <= tolerance
    return TorchBackend(model, read_spans(model.config) if has_windows else full, supports_trees, threads)


@contextmanager
def _narrow_windows(config: PreTrainedConfig) -> Iterator[None]:
    """So that a few tokens cross their edges."""
    real = {name: size for name in ("sliding_window", "attention_chunk_size") if (size := getattr(config, name, None))}
    config.update(dict.fromkeys(real, _WINDOW))
    try:
        yield
    finally:
        config.update(real)


def _reads_ahead(blueprint: Blueprint, model: PreTrainedModel, threads: int) -> bool:
    """16-bit rounding can hide this from the other checks. Two passes of one shape round alike."""
    claims = [module.is_causal for module in model.modules() if hasattr(module, "is_causal")]
    if not claims or any(claims):
        return False
    one, other = (_uncached(blueprint.name, model, [0, last], threads)[0] for last in (0, blueprint.vocab_size - 1))
    return not one.equal(other)


def _uncached(name: str, model: PreTrainedModel, tokens: list[int], threads: int) -> Tensor:
    try:
        with computing(), taking_turn(threads):
            logits: Tensor = (
                model(input_ids=upload(np.array([tokens]), model.device), use_cache=False).logits[0].float()
            )
    except ModelError:
        raise
    except Exception as cause:  # The model's code may raise anything.
        raise ModelError(
            f"transformers cannot run {name} on {model.device} ({cause!r:.200}). Try another model."
        ) from cause
    if not logits.softmax(1).isfinite().all():
        raise ModelError(f"The output of {name} is not finite. It is corrupt, or needs bf16 or f32 weights.")
    return logits


def _error(backend: TorchBackend, tokens: list[int], expected: Tensor) -> float:
    """How far a branch's logits are from `expected`, relative to their spread, with decoys before and beside it."""

    def chain(part: list[int], parent: int | None, first_slot: int, wanted: bool) -> list[Row]:
        parents = [parent, *range(first_slot, first_slot + len(part) - 1)]
        return [Row(token, 0, parent, wanted) for token, parent in zip(part, parents, strict=True)]

    prefix, branch, decoys = tokens[:_PREFIX], tokens[_PREFIX:-_DECOYS], tokens[-_DECOYS:]
    start = _PREFIX + _GAP * backend.supports_trees
    try:
        backend.run(chain(prefix + decoys, None, 0, wanted=False))
        backend.keep(0, _PREFIX)
        backend.waste(0, start - _PREFIX)
        beside = chain(decoys, _PREFIX - 1, start, wanted=False) if backend.supports_trees else []
        logits = backend.run(beside + chain(branch, _PREFIX - 1, start + len(beside), wanted=True))
        errors = (logits - expected).std(1) / expected.std(1).clamp(min=1e-30)
    except ModelError:
        raise
    except Exception:  # This is how most models decline a mask or a cache.
        return math.inf
    # The median, since rounding can send one row to other experts.
    return float(errors.nan_to_num(math.inf).median())
