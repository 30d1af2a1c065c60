"""Puts an adapter's whole tensors, such as PEFT's `modules_to_save`, in the place of the base's."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from forecheck.checkpoints.adapters import MERGE_REMEDY
from forecheck.checkpoints.lora.adapter import Adapter
from forecheck.checkpoints.tensors import Tensors
from forecheck.errors import ModelError

_EMBEDDINGS, _HEAD = ("model.embed_tokens.weight", "wte.weight"), "lm_head.weight"
# The other tensors that llama.cpp's converter leaves as they are, or whose change is undone on reading.
_SAME_IN_GGUF = re.compile(r"(?!.*linear_attn)(.*\.bias|.*(norm|ln_\w+)\.weight)")


def with_vocabulary_of(adapter: Adapter, config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The base's config, with the adapter's vocabulary size if it brings both an embedding and an LM head."""
    tables = [each.shape[0] for each in adapter.replacements if each.name in (*_EMBEDDINGS, _HEAD) and each.shape]
    if len(tables) < 2:
        return config
    size, text = {"vocab_size": tables[0]}, config.get("text_config")
    return {**config, **size} | ({"text_config": text | size} if isinstance(text, dict) else {})


def replace_tensors(base: Tensors, adapter: Adapter, config: Mapping[str, Any], is_gguf: bool) -> Tensors:
    tensors = {each.name: each for each in base}
    embedding = next((tensors[name] for name in _EMBEDDINGS if name in tensors), None)
    if embedding and any(each.name in (embedding.name, _HEAD) for each in adapter.replacements):
        # PEFT trains a copy of a tied table, so the other use of that table keeps the base's values.
        tensors.setdefault(_HEAD, replace(embedding, name=_HEAD))
    for tensor in adapter.replacements:
        name, is_table = tensor.name, tensor.name in (*_EMBEDDINGS, _HEAD)
        is_shifted = "norm" in name and (adapter.is_gguf or config.get("norms_include_one"))
        if adapter.is_gguf != is_gguf and not is_table and (is_shifted or not _SAME_IN_GGUF.fullmatch(name)):
            raise ModelError(
                f"{adapter.name} replaces the whole tensor {name}, which GGUF may store in another way. "
                f"Use the model's {'GGUF file' if adapter.is_gguf else 'safetensors'}."
            )
        if not (original := tensors.get(name)):
            raise ModelError(f"{adapter.name} has the tensor {name}, which this model lacks. {MERGE_REMEDY}")
        if tensor.shape[is_table:] != original.shape[is_table:]:
            raise ModelError(
                f"{adapter.name} is an adapter for another model: it has {name} in the shape {tensor.shape}, "
                f"and this model in {original.shape}."
            )
        tensors[name] = tensor
    return base.with_tensors(tensors.values(), f"Check that the adapter {adapter.name} was made for this model.")
