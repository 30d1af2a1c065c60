"""Restates Gemma 3's files from Ollama as llama.cpp's converter would have written them."""

import re
from collections.abc import Mapping

import numpy as np
from gguf import TokenType

from forecheck.checkpoints.gguf.header import StoredTensor
from forecheck.checkpoints.gguf.metadata import Metadata, Value

_VISION_KEYS = ("gemma3.vision.", "gemma3.mm.")
_VISION_TENSORS = ("v.", "mm.")
_GLOBAL_BASE, _LOCAL_BASE = "gemma3.rope.global.freq_base", "gemma3.rope.local.freq_base"
_RENAMED = {_GLOBAL_BASE: "gemma3.rope.freq_base", _LOCAL_BASE: "gemma3.rope.freq_base_swa"}
_DEFAULTS: dict[str, Value] = {
    "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
    "gemma3.rope.freq_base": 1e6,
    "tokenizer.ggml.add_space_prefix": False,
}
_STRETCHED_ROPE: dict[str, Value] = {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
_ADDED = re.compile(r"<.+>|▁{2,}|\n+|\t+")
# Gemma has no turn for the system, whose text leads the user's.
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if loop.first or loop.previtem.role != 'system' %}"
    "{{ '<start_of_turn>' + ('model' if message.role == 'assistant' else 'user') + '\\n' }}{% endif %}"
    "{{ message.content + '\\n\\n' if message.role == 'system' else message.content | trim + '<end_of_turn>\\n' }}"
    "{% endfor %}{{ '<start_of_turn>model\\n' if add_generation_prompt }}"
)


def restate(metadata: Metadata) -> Metadata:
    stored = metadata.values
    values = {_RENAMED.get(key, key): value for key, value in stored.items() if not key.startswith(_VISION_KEYS)}
    defaults = dict(_DEFAULTS)
    if _LOCAL_BASE in stored or "gemma3.rope.freq_base" not in stored:
        # Only Ollama writes the rope so, and it keeps the template in another file.
        defaults["tokenizer.chat_template"] = _CHAT_TEMPLATE
        if "tokenizer.ggml.scores" in stored:
            values["tokenizer.ggml.token_type"] = _restored_types(metadata)
        # Every size with a vision tower has this rope, and Ollama records none for them.
        if "gemma3.vision.block_count" in stored and "gemma3.rope.freq_base" not in values:
            defaults |= _STRETCHED_ROPE
    # Ollama's first converter wrote Gemma 2's cap for a model that has none.
    if _GLOBAL_BASE in stored and metadata.get("gemma3.final_logit_softcapping", float, 0.0) == 30:
        del values["gemma3.final_logit_softcapping"]
    return Metadata(metadata.path, defaults | values)


def language_model(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(_VISION_TENSORS)}


def _restored_types(metadata: Metadata) -> Value:
    """Ollama types the added tokens as ordinary, though no merges lead to `<table>`, say. They have no score."""
    spellings = metadata.strings("tokenizer.ggml.tokens")
    types, scores = (metadata.numbers(f"tokenizer.ggml.{key}", len(spellings)) for key in ("token_type", "scores"))
    unscored = np.flatnonzero((types == TokenType.NORMAL) & (scores == 0)).tolist()
    types = types.copy()
    types[[i for i in unscored if _ADDED.fullmatch(spellings[i])]] = TokenType.USER_DEFINED
    return types
