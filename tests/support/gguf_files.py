"""Turns a tiny transformers folder into a GGUF file, as llama.cpp's converter would."""

import json
import re
import zlib

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, TokenType

from forecheck.checkpoints.gguf.header import read_header
from support.block_layouts import dequantise

ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}
# `gguf` cannot quantise to these types, so they get random blocks. Each maps a scale's offset to its relative size.
RANDOM_BLOCK_SCALES = {
    "q2_k": {80: 1, 82: 1.5},
    "q3_k": {108: 1},
    "q4_k": {0: 1, 2: 7.5},
    "q5_k": {0: 1, 2: 15.5},
    "q6_k": {208: 1},
    **{name: {0: 1} for name in ("iq4_nl", "iq4_xs", "iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_s")},
}
DRAWN_BLOCK_TYPES = ("iq1_m", "nvfp4", "q1_0")  # which it cannot quantise to either
YARN_KEYS = {
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
SAMPLING_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "repetition_penalty": "penalty_repeat"}


def write_gguf(folder, path, types="f32", *, metadata=(), tensors=(), tensors_per_shard=0, **writer_options):
    """Returns the first shard's path. `types` is one tensor type, or several for the matrices to take in turn.

    `metadata` and `tensors` add to the converter's own, or replace them, or with None remove them.
    """
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder)
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    values = {f"{architecture}.{key}": value for key, value in _settings(config).items()}
    values |= _sampling(folder) | _vocabulary(folder, config) | dict(metadata)
    stored = _tensors(folder, config, architecture, types)
    stored |= {name: None if data is None else ("f32", np.float32(data)) for name, data in dict(tensors).items()}

    return _write(path, architecture, values, stored, split_max_tensors=tensors_per_shard, **writer_options)


def edited_gguf(source, path, metadata=(), edit_tensors=dict):
    """A copy of a file, with `metadata` as in `write_gguf`. `edit_tensors` changes a dict of (type, rows) by name."""
    values = {
        key: value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in read_header(source).metadata.values.items()
    }
    stored = {each.name: (each.tensor_type.name, each.data) for each in gguf.GGUFReader(source).tensors}
    # The writer cannot tell the type of an empty list.
    values = {key: value for key, value in values.items() if value != []} | dict(metadata)
    return _write(path, values["general.architecture"], values, edit_tensors(stored))


def _write(path, architecture, values, stored, **writer_options):
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, value in values.items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            is_count = type(value) is int and value >= 0
            writer.add_key_value(key, value, GGUFValueType.UINT32 if is_count else GGUFValueType.get_type(value))
    for name, entry in stored.items():
        if entry is not None:
            writer.add_tensor(name, entry[1], raw_dtype=_type(entry[0]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def rounded_reference(folder, types):
    """transformers' model, with the values that `write_gguf` stores for these types."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name, (kind, stored) in _quantised_weights(folder, types).items():
        values = torch.tensor(gguf.dequantize(stored, _type(kind)))
        model.get_parameter(name).data = values.T if _is_conv1d(name) else values
    return model


def tokenizer_metadata(tokenizer, size=0, pre="gpt-2"):
    """The GGUF keys for the content of a tokenizer.json, padded to `size` tokens."""
    model, is_sentencepiece = tokenizer["model"], tokenizer["model"].get("byte_fallback")
    entries = {
        i: (spelling, TokenType.BYTE if re.fullmatch("<0x..>", spelling) else TokenType.NORMAL)
        for spelling, i in model["vocab"].items()
    }
    for token in tokenizer["added_tokens"]:
        plain = (token["content"].replace("▁", " "), TokenType.USER_DEFINED)
        entries[token["id"]] = (token["content"], TokenType.CONTROL) if token["special"] else plain
    padded = [entries.get(i, (f"[PAD{i}]", TokenType.UNUSED)) for i in range(max(size, len(entries)))]
    keys = {"tokens": [spelling for spelling, _ in padded], "token_type": [int(kind) for _, kind in padded]}
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if is_sentencepiece:
        scores = {left + right: -float(rank) for rank, (left, right) in enumerate(merges)}
        keys |= {"model": "llama", "pre": "default", "scores": [scores.get(token, -1e3) for token in keys["tokens"]]}
    else:
        keys |= {"model": "gpt2", "pre": pre, "merges": list(map(" ".join, merges))}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _read_json(path):
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def _vocabulary(folder, config):
    keys = tokenizer_metadata(_read_json(folder / "tokenizer.json"), config.vocab_size)
    settings = _read_json(folder / "tokenizer_config.json")
    for name in ("bos", "eos"):
        keys[f"tokenizer.ggml.{name}_token_id"] = keys["tokenizer.ggml.tokens"].index(settings[f"{name}_token"])
    return keys | {"tokenizer.chat_template": settings.get("chat_template")}


def _sampling(folder):
    generation = _read_json(folder / "generation_config.json")
    return {f"general.sampling.{theirs}": generation.get(ours) for ours, theirs in SAMPLING_KEYS.items()}


def _settings(config):
    """The converter drops the windows of Mistral and Qwen, and Gemma's pattern of layers and query scale."""
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
    }
    if config.model_type == "gpt2":
        inner = config.n_inner or 4 * config.n_embd
        return settings | {"feed_forward_length": inner, "attention.layer_norm_epsilon": config.layer_norm_epsilon}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    settings |= {
        "feed_forward_length": config.intermediate_size,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": getattr(config, "head_dim", None),
        "attention.value_length": getattr(config, "head_dim", None),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
        settings |= {f"rope.scaling.{theirs}": rope.get(ours) for ours, theirs in YARN_KEYS.items()}
    if config.model_type in ("llama", "mistral", "smollm3", "granite"):
        settings |= {"vocab_size": config.vocab_size, "rope.dimension_count": _head_dim(config)}
    if config.model_type == "granite":
        settings |= {
            "attention.scale": float(config.attention_multiplier),
            "embedding_scale": float(config.embedding_multiplier),
            "residual_scale": float(config.residual_multiplier),
            "logit_scale": float(config.logits_scaling),
        }
    if config.model_type == "gemma3_text":
        settings |= {
            "attention.sliding_window": config.sliding_window,
            "rope.freq_base_swa": float(config.rope_parameters["sliding_attention"]["rope_theta"]),
            "final_logit_softcapping": config.final_logit_softcapping,
        }
    return settings


def _head_dim(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _tensors(folder, config, architecture, types):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    tensors = {}
    if architecture == "llama" and config.rope_parameters["rope_type"] == "llama3":
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        plain = config.rope_parameters["rope_theta"] ** (-np.arange(0, config.head_dim, 2) / config.head_dim)
        tensors["rope_freqs.weight"] = ("f32", np.float32(plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0].numpy()))
    for name, (kind, stored) in _quantised_weights(folder, types).items():
        if architecture in ("llama", "smollm3", "granite") and re.search("[qk]_proj", name):
            # Within a head, output i and output i + half become neighbours.
            order = np.arange(len(stored)).reshape(-1, 2, _head_dim(config) // 2).transpose(0, 2, 1)
            stored = stored[order.ravel()]
        if architecture == "gemma3" and name.endswith("norm.weight"):
            stored = stored + 1
        tensors[names.get_name(name, (".weight", ".bias"))] = (kind, stored)
    return tensors


def _quantised_weights(folder, types):
    """Each weight's type and stored rows. Vectors, positions and rows that fill no whole blocks stay floats."""
    from safetensors.torch import load_file

    types, weights, matrices = types.split(), {}, 0
    files = sorted(folder.glob("*.safetensors"))
    for name, tensor in sorted(item for file in files for item in load_file(file).items()):
        values = (tensor.T if _is_conv1d(name) else tensor).float().contiguous().numpy()
        kind = "f32"
        if values.ndim == 2 and "wpe" not in name:
            kind, matrices = types[matrices % len(types)], matrices + 1
            kind = "f16" if values.shape[1] % gguf.GGML_QUANT_SIZES[_type(kind)][0] else kind
        quantise = _random_blocks if kind in RANDOM_BLOCK_SCALES else gguf.quantize
        quantise = _drawn_blocks if kind in DRAWN_BLOCK_TYPES else quantise
        weights[name] = (kind, quantise(values, _type(kind)))
    return weights


def _random_blocks(values, kind):
    """Random quantised blocks that decode to the same standard deviation as `values`."""
    shape = gguf.quant_shape_to_byte_shape(values.shape, kind)
    stored = np.random.default_rng(zlib.crc32(values)).integers(256, size=shape, dtype=np.uint8)
    halves = stored.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]).view(np.float16)

    def spread(scale):
        for offset, share in RANDOM_BLOCK_SCALES[kind.name.lower()].items():
            halves[:, offset // 2] = scale * share
        return gguf.dequantize(stored, kind).std()

    spread(values.std() / spread(1))
    return stored


def _drawn_blocks(values, kind):
    """Blocks drawn from those of many random ones whose standard deviation is nearest to that of `values`."""
    random, (columns, size) = np.random.default_rng(zlib.crc32(values)), gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(127, size=(4096, size), dtype=np.uint8)  # Larger bytes are no scales in NVFP4.
    with np.errstate(all="ignore"):
        nearest = np.argsort(np.abs(dequantise(blocks, kind.name.lower()).std(1) - values.std()))[:64]
    return blocks[random.choice(nearest, values.size // columns)].reshape(len(values), -1)


def _is_conv1d(name):
    return re.search(r"\.c_\w+\.weight", name) is not None


def _type(name):
    return GGMLQuantizationType[name.upper()]
