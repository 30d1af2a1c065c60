"""Gives a GGUF file's tensors the names and conventions of transformers."""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np

from forecheck.checkpoints.gguf.header import StoredTensor
from forecheck.checkpoints.tensors import Bytes, Floats, Tensor, Tensors
from forecheck.errors import ModelError

# A setting stored as a tensor, which belongs in the config.
ROPE_DIVISORS = "rope_freqs.weight"

_LLAMA_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.N.attn_norm": "model.layers.N.input_layernorm",
    "blk.N.attn_q": "model.layers.N.self_attn.q_proj",
    "blk.N.attn_k": "model.layers.N.self_attn.k_proj",
    "blk.N.attn_v": "model.layers.N.self_attn.v_proj",
    "blk.N.attn_q_norm": "model.layers.N.self_attn.q_norm",
    "blk.N.attn_k_norm": "model.layers.N.self_attn.k_norm",
    "blk.N.attn_output": "model.layers.N.self_attn.o_proj",
    "blk.N.ffn_norm": "model.layers.N.post_attention_layernorm",
    "blk.N.ffn_gate": "model.layers.N.mlp.gate_proj",
    "blk.N.ffn_up": "model.layers.N.mlp.up_proj",
    "blk.N.ffn_down": "model.layers.N.mlp.down_proj",
}
_GEMMA3_NAMES = _LLAMA_NAMES | {
    "blk.N.post_attention_norm": "model.layers.N.post_attention_layernorm",
    "blk.N.ffn_norm": "model.layers.N.pre_feedforward_layernorm",
    "blk.N.post_ffw_norm": "model.layers.N.post_feedforward_layernorm",
}
_GPT2_NAMES = {
    "token_embd": "wte",
    "position_embd": "wpe",
    "output_norm": "ln_f",
    "output": "lm_head",
    "blk.N.attn_norm": "h.N.ln_1",
    "blk.N.attn_qkv": "h.N.attn.c_attn",
    "blk.N.attn_output": "h.N.attn.c_proj",
    "blk.N.ffn_norm": "h.N.ln_2",
    "blk.N.ffn_up": "h.N.mlp.c_fc",
    "blk.N.ffn_down": "h.N.mlp.c_proj",
}
NAMES = {
    "llama": _LLAMA_NAMES,
    "qwen2": _LLAMA_NAMES,
    "qwen3": _LLAMA_NAMES,
    "gemma3": _GEMMA3_NAMES,
    "gpt2": _GPT2_NAMES,
}
_STORED_NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<part>\w+)\.(?P<kind>weight|bias)")


class _Blocks(Tensor):
    """Rows in any type that the `gguf` package decodes."""

    @property
    def decodable(self) -> bool:
        return True

    @property
    def row_bytes(self) -> int:
        return gguf.quant_shape_to_byte_shape(self.shape, self._type)[-1]

    @property
    def _type(self) -> gguf.GGMLQuantizationType:
        return gguf.GGMLQuantizationType[self.format.upper()]

    def _decode(self, stored: Bytes) -> Floats:
        # A corrupt scale gives NaN, which the caller reports.
        with np.errstate(all="ignore"):
            return gguf.dequantize(stored, self._type)


@dataclass(frozen=True)
class _Interleaved(_Blocks):
    """Llama's Q and K. GGUF puts side by side the two outputs that rope turns together."""

    head_dim: int

    def chunks(self) -> Iterator[tuple[int, Bytes]]:
        output_bytes = self.rows * self.row_bytes // self.shape[0]
        for first, stored in self._read(rows_together=self.head_dim):
            pairs = stored.reshape(-1, self.head_dim // 2, 2, output_bytes)
            yield first, pairs.swapaxes(1, 2).reshape(stored.shape)


class _PlusOne(_Blocks):
    """Gemma's norms. GGUF stores the whole gain, and transformers its difference from 1."""

    def _decode(self, stored: Bytes) -> Floats:
        return super()._decode(stored) - np.float32(1)


def translate(model: str, architecture: str, stored: Mapping[str, StoredTensor], config: Mapping[str, Any]) -> Tensors:
    tensors: list[Tensor] = []
    for tensor in stored.values():
        if tensor.name == ROPE_DIVISORS:
            continue
        if (name := _translate_name(tensor.name, NAMES[architecture])) is None:
            raise ModelError(
                f"{model} has the tensor {tensor.name!r:.80}, which is not supported. Use a plain {architecture} model."
            )
        fields = (name, tensor.path, tensor.offset, _format(tensor), tensor.shape)
        if architecture == "llama" and re.search(r"\.[qk]_proj\.", name):
            tensors.append(_Interleaved(*fields, config["head_dim"]))
        else:
            tensors.append((_PlusOne if architecture == "gemma3" and "norm" in name else _Blocks)(*fields))
    return Tensors(model, tensors, "Download or convert the model again.")


def read_vector(tensor: StoredTensor) -> list[float]:
    return _Blocks(tensor.name, tensor.path, tensor.offset, _format(tensor), tensor.shape).vector()


def _translate_name(stored: str, names: Mapping[str, str]) -> str | None:
    if (found := _STORED_NAME.fullmatch(stored)) is None:
        return None
    name = names.get(f"blk.N.{found['part']}" if found["layer"] else found["part"])
    return name and f"{name.replace('N', found['layer'] or '')}.{found['kind']}"


def _format(tensor: StoredTensor) -> str:
    is_quantised_vector = len(tensor.shape) == 1 and gguf.GGML_QUANT_SIZES[tensor.type][0] > 1
    if is_quantised_vector or not _can_decode(tensor.type):
        raise ModelError(
            f"{tensor.path} stores {tensor.name} as {tensor.type.name}, which is not supported. "
            "Use another quantisation, such as Q4_K_M."
        )
    return tensor.type.name.lower()


@functools.cache
def _can_decode(kind: gguf.GGMLQuantizationType) -> bool:
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
