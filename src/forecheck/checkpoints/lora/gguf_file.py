"""Reads an adapter that llama.cpp's convert_lora_to_gguf.py has written."""

import math

from forecheck.checkpoints.adapters import MERGE_REMEDY
from forecheck.checkpoints.gguf.header import StoredTensor, read_header
from forecheck.checkpoints.gguf.layout import GgufLayout
from forecheck.checkpoints.gguf.metadata import Metadata
from forecheck.checkpoints.gguf.source import GgufSource
from forecheck.checkpoints.gguf.tensors import translate
from forecheck.checkpoints.lora.adapter import Adapter, Factors, unscalable
from forecheck.errors import ModelError

_ALPHA = "adapter.lora.alpha"
# The last two only tell a client what the adapter is for.
_KNOWN_KEYS = {"adapter.type", _ALPHA, "adapter.lora.task_name", "adapter.lora.prompt_prefix"}
_SUFFIXES = (".lora_a", ".lora_b")


def read_adapter(source: GgufSource, scale: float, layout: GgufLayout, head_dim: int) -> Adapter:
    if source.needs_download:
        source.download()
    name, header = source.name, read_header(source.path, source.versions)
    alpha = _check_metadata(name, header.metadata, layout)
    if not header.tensors:
        raise ModelError(f"The adapter {name} holds no tensors.")
    if not layout.interleaves_rope:  # A model's fused QKV is split on reading, but an adapter's can stay as it is.
        layout = layout._replace(names={"blk.N.attn_qkv": "model.layers.N.self_attn.qkv_proj", **layout.names})
    by_suffix: dict[str, dict[str, StoredTensor]] = {suffix: {} for suffix in (*_SUFFIXES, "")}
    for tensor in header.tensors:
        if "_exps." in tensor.name:
            raise ModelError(f"{name} adapts experts ({tensor.name}), which is not supported. {MERGE_REMEDY}")
        suffix = next(each for each in by_suffix if tensor.name.endswith(each))
        if not suffix and scale != 1:
            raise unscalable(name, tensor.name)
        by_suffix[suffix][tensor.name] = tensor._replace(name=tensor.name.removesuffix(suffix))
    # The converter permutes the rows of Q and K, and those are B's rows.
    a = translate(name, layout._replace(interleaves_rope=False), by_suffix[".lora_a"], head_dim)
    b = translate(name, layout, by_suffix[".lora_b"], head_dim)
    factors = {}
    for key in dict.fromkeys(tensor.name for tensor in (*a, *b)):
        layer = key.removesuffix(".weight")
        pair = Factors.pair(a.find(key), b.find(key), is_a_transposed=layer == layout.names["token_embd"])
        factors[layer] = pair._replace(gain=alpha / pair.rank if alpha else 1.0)  # llama.cpp's rule
    return Adapter(name, scale, factors, list(translate(name, layout, by_suffix[""], head_dim)))


def _check_metadata(name: str, metadata: Metadata, layout: GgufLayout) -> float:
    """Returns the adapter's alpha, or 0 if it has none."""
    if metadata.get("general.type", str, "model") != "adapter":
        raise ModelError(f"{name} is no adapter. Name a file from llama.cpp's convert_lora_to_gguf.py.")
    if (found := metadata.get("general.architecture", str)) not in (layout.architecture, *layout.aliases):
        raise ModelError(
            f"{name} is an adapter for another model: its architecture is {found!r:.40}, not {layout.architecture!r}."
        )
    unknown = [key for key in metadata.values if key.startswith("adapter.") and key not in _KNOWN_KEYS]
    if key := min(unknown, default=None) if metadata.get("adapter.type", str) == "lora" else "adapter.type":
        raise ModelError(f"The adapter {name} sets {key:.80} to {metadata.describe(key)}, which is not supported.")
    if not math.isfinite(alpha := metadata.get(_ALPHA, float, 0.0)):
        raise metadata.refusal(_ALPHA, "a finite number")
    return alpha
