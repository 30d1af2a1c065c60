"""Finds out whether a model supports rollback and trees, by comparing a few short passes with an uncached one.

A list of supported architectures would be out of date with the next release of transformers.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from forecheck.backends.protocol import Row
from forecheck.backends.torch.backend import TorchBackend, exclusive_model_call
from forecheck.backends.torch.cache import AttentionSpan
from forecheck.backends.torch.cuda_graphs import CudaGraphs
from forecheck.backends.torch.devices import inference_mode, matmul_epsilon, upload
from forecheck.backends.torch.model_spec import TorchModelSpec, layer_spans
from forecheck.errors import ModelError

_PREFIX, _BRANCH, _DECOYS = 4, 5, 3  # the test tree's lengths in tokens; decoys are rejected guesses
_WINDOW = 3
# Unused slots between the prefix and the branch, so that a model that takes slots for positions goes far wrong.
_GAP_SLOTS = 512

_log = logging.getLogger("forecheck")


def checked_backend(model_spec: TorchModelSpec, model: PreTrainedModel, threads: int) -> TorchBackend:
    tokens = np.random.default_rng(0).integers(model_spec.vocab_size, size=_PREFIX + _BRANCH + _DECOYS).tolist()
    rounding = math.sqrt(matmul_epsilon(model.device, model.dtype))
    with _narrow_windows(model.config.get_text_config(decoder=True)):
        expected = _uncached_logits(model_spec.name, model, tokens[:-_DECOYS], threads)[_PREFIX:]

        def chain_error(spans: Sequence[AttentionSpan]) -> float:
            return _branch_error(TorchBackend(model, spans, False, threads), tokens, expected)

        windowed = layer_spans(model.config)
        full = [AttentionSpan()] * len(windowed)
        # Given a chain and its whole past, the model does its own masking, so any error here is rounding noise.
        if (noise := chain_error(full)) > 3 * rounding or _is_bidirectional(model_spec, model, threads):
            raise model_spec.rollback_error()
        tolerance = 3 * noise + rounding
        # A config may name a window that its model ignores.
        has_windows = windowed != full and chain_error(windowed) <= tolerance
        spans = windowed if has_windows else full
        for_trees, graphs = partial(TorchBackend, model, spans, True, threads), None
        supports_trees = _reads_trees(for_trees, tokens, expected, tolerance)
        if supports_trees and model.device.type == "cuda":
            captured = for_trees().capture_graphs()
            if isinstance(captured, CudaGraphs) and _branch_error(for_trees(captured), tokens, expected) <= tolerance:
                graphs = captured
            else:
                reason = captured if isinstance(captured, str) else "they change its output"
                _log.info("%s runs without CUDA graphs, since %s.", model_spec.name, reason)
    return TorchBackend(model, layer_spans(model.config) if has_windows else full, supports_trees, threads, graphs)


def _reads_trees(
    new_backend: Callable[[], TorchBackend], tokens: list[int], expected: Tensor, tolerance: float
) -> bool:
    """Whether a tree's logits are right, and do not depend on the length that the cache reports.

    16-bit rounding can hide that dependence, as it does Llama 4's. But passes of one shape round alike, so they are
    compared exactly, unless the model's kernels do not even repeat their own results.
    """
    if (error := _branch_error(new_backend(), tokens, expected)) > tolerance:
        return False
    shorter = new_backend()
    shorter.decoy_length = _PREFIX
    return _branch_error(shorter, tokens, expected) == error or _branch_error(new_backend(), tokens, expected) != error


@contextmanager
def _narrow_windows(config: PreTrainedConfig) -> Iterator[None]:
    """Shrinks the config's attention windows, so that a few tokens cross their edges."""
    real = {name: size for name in ("sliding_window", "attention_chunk_size") if (size := getattr(config, name, None))}
    config.update(dict.fromkeys(real, _WINDOW))
    try:
        yield
    finally:
        config.update(real)


def _is_bidirectional(model_spec: TorchModelSpec, model: PreTrainedModel, threads: int) -> bool:
    """Whether the model attends to later tokens. Rounding can hide that from the other checks, but not from this."""
    causal_flags = [module.is_causal for module in model.modules() if hasattr(module, "is_causal")]
    if not causal_flags or any(causal_flags):
        return False
    # Two passes of the same shape round alike, so they can be compared exactly.
    prompts = [0, 0], [0, model_spec.vocab_size - 1]
    one, other = (_uncached_logits(model_spec.name, model, tokens, threads)[0] for tokens in prompts)
    return not one.equal(other)


def _uncached_logits(name: str, model: PreTrainedModel, tokens: list[int], threads: int) -> Tensor:
    try:
        with inference_mode(), exclusive_model_call(threads):
            input_ids = upload(np.array([tokens]), model.device)
            logits: Tensor = model(input_ids=input_ids, use_cache=False).logits[0].float()
    except ModelError:
        raise
    except Exception as cause:  # The model's code may raise anything.
        raise ModelError(
            f"transformers cannot run {name} on {model.device} ({cause!r:.200}). Try another model."
        ) from cause
    if not logits.softmax(1).isfinite().all():
        raise ModelError(f"The output of {name} is not finite. It is corrupt, or needs bf16 or f32 weights.")
    return logits


def _branch_error(backend: TorchBackend, tokens: list[int], expected: Tensor) -> float:
    """How far a branch's logits are from `expected`, relative to their spread, with decoys before and beside it."""

    def chain(part: list[int], parent: int | None, first_slot: int, wanted: bool) -> list[Row]:
        parents = [parent, *range(first_slot, first_slot + len(part) - 1)]
        return [Row(token, 0, parent, wanted) for token, parent in zip(part, parents, strict=True)]

    prefix, branch, decoys = tokens[:_PREFIX], tokens[_PREFIX:-_DECOYS], tokens[-_DECOYS:]
    start = _PREFIX + _GAP_SLOTS * backend.supports_trees
    try:
        backend.run(chain(prefix + decoys, None, 0, wanted=False))
        backend.keep(0, _PREFIX)
        backend.add_dummy_slots(0, start - _PREFIX)
        beside = chain(decoys, _PREFIX - 1, start, wanted=False) if backend.supports_trees else []
        logits = backend.run(beside + chain(branch, _PREFIX - 1, start + len(beside), wanted=True))
        errors = (logits - expected).std(1) / expected.std(1).clamp(min=1e-30)
    except ModelError:
        raise
    except Exception:  # Most models reject an unsupported mask or cache by raising.
        return math.inf
    # Take the median, since rounding can route one row to other experts.
    return float(errors.nan_to_num(math.inf).median())
