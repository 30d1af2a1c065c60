"""Files from Ollama's converter, and the layouts of earlier converters."""

import json
import struct

import numpy as np
import pytest

from converted import record, record_ollama
from converted.record import logprob_errors, our_logprobs
from forecheck import Engine, ModelError
from forecheck.models.checkpoint import open_checkpoint
from support import internals
from support.gguf_files import edited_gguf
from support.scripts import fix_costs, outcome
from support.streaming import streamed_engine

OLLAMA = record_ollama.HERE
TOKENS = list(range(100, 100 + record.CONTEXT))
WHOLE_HEADS = {f"deepseek2.attention.{part}_length_mla": None for part in ("key", "value")}
WHOLE_HEADS |= {"deepseek2.attention.key_length": 48, "deepseek2.attention.value_length": 32}
NO_YARN_KEYS = dict.fromkeys(
    f"mistral3.rope.scaling.{key}" for key in ("type", "factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
)


@pytest.mark.parametrize("name", record_ollama.CASES)
def test_logprobs_are_those_of_transformers_before_the_conversion(name):
    recorded = json.loads((OLLAMA / f"{name}.json").read_text())
    errors = logprob_errors(our_logprobs(OLLAMA / f"{name}.gguf", recorded["tokens"]), recorded["logprobs"])
    # The inputs of gpt-oss's MXFP4 experts are rounded to 8 bits.
    assert errors.max() < (0.06 if name == "gptoss" else 0.03)


@pytest.mark.parametrize("name", record_ollama.CASES)
def test_streaming_and_speculation_change_nothing(name):
    path = OLLAMA / f"{name}.gguf"
    options = {"seed": 0, "temperature": 2, "max_tokens": 30, "ignore_eos": True, "logprobs": 2}
    result = fix_costs(streamed_engine(path, path)).generate(record.TEXT, speculation=3, **options)
    assert outcome(result) == outcome(Engine(path, None).generate(record.TEXT, speculation="off", **options))
    assert result.stats.accepted


@pytest.mark.parametrize(
    ("name", "pieces"), [("gptoss", ["Low", "World", "123", "4"]), ("mistral3", ["Low", "World", *"1234"])]
)
def test_a_file_that_names_no_pre_tokenizer_gets_its_familys(name, pieces):
    tokenizer = open_checkpoint(str(OLLAMA / f"{name}.gguf")).tokenizer
    assert [piece for piece, _ in tokenizer.pre_tokenizer.pre_tokenize_str("LowWorld1234")] == pieces


def test_ollamas_keys_for_llamas_head_size(tmp_path):
    path = record.HERE / "llama-fused.gguf"
    config = open_checkpoint(str(path)).raw_config
    keys = {"llama.attention.head_dim": config["head_dim"], "llama.rope.dimension_count": config["head_dim"] + 2}
    assert open_checkpoint(str(edited_gguf(path, tmp_path / "model.gguf", keys))).raw_config == config


def renaming(old, new):
    return lambda tensors: {name.replace(old, new): entry for name, entry in tensors.items()}


def unstacking_experts(tensors):
    stacks = {name: tensors.pop(name) for name in list(tensors) if "_exps" in name}
    return tensors | {
        name.replace("_exps", f".{index}"): (kind, rows)
        for name, (kind, stack) in stacks.items()
        for index, rows in enumerate(stack)
    }


def fusing_qkv(tensors):
    for name in [name for name in tensors if ".attn_q." in name]:
        kinds, parts = zip(*(tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"), strict=True)
        tensors[name.replace("attn_q", "attn_qkv")] = kinds[0], np.concatenate(parts)
    return tensors


def joining_key_and_value_maps(tensors):
    for name in [name for name in tensors if "attn_k_b" in name]:
        (kind, keys), (_, values) = tensors.pop(name), tensors.pop(name.replace("k_b", "v_b"))
        tensors[name.replace("k_b", "kv_b")] = kind, np.hstack([keys.swapaxes(1, 2), values]).reshape(-1, 32)
    return tensors


def keeping_both_kinds_of_maps(tensors):
    """ik_llama.cpp's converter keeps the joined matrix too, and stacks the heads of the other two in two dimensions."""
    apart = {name: entry for name, entry in tensors.items() if "attn_k_b" in name or "attn_v_b" in name}
    flat = {name: (kind, maps.reshape(-1, maps.shape[-1])) for name, (kind, maps) in apart.items()}
    return joining_key_and_value_maps(tensors) | flat


def grouping_by_key_head(tensors):
    (kind, qkv), (_, gate) = tensors.pop("blk.0.attn_qkv.weight"), tensors.pop("blk.0.attn_gate.weight")
    parts = [part.reshape(2, -1, 32) for part in (*np.split(qkv, [16, 32]), gate)]  # [key heads, rows, width]
    return tensors | {"blk.0.ssm_in.weight": (kind, np.concatenate(parts, axis=1).reshape(-1, 32))}


@pytest.mark.parametrize(
    ("name", "metadata", "edit_tensors"),
    [
        ("deepseek-v2", WHOLE_HEADS, joining_key_and_value_maps),
        ("deepseek-v2", WHOLE_HEADS, keeping_both_kinds_of_maps),
        ("deepseek-v3", {"deepseek2.expert_gating_func": None}, dict),
        ("lfm2", {"lfm2.feed_forward_length": 48}, renaming("token_embd_norm", "output_norm")),
        ("ollama/gemma4", {}, renaming("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")),
        ("ollama/gptoss", {"gptoss.rope.scaling.original_context_length": 0}, fusing_qkv),
        ("ollama/mistral3", NO_YARN_KEYS, dict),
        ("mixtral", {}, unstacking_experts),
        ("qwen3next", {}, grouping_by_key_head),
        (
            "qwen3next",
            {"qwen3next.attention.recurrent_layers": None, "qwen3next.attention.head_count_kv": [0, 2]}
            | {"qwen3next.norm_top_k_prob": True},
            renaming("ssm_dt.bias", "ssm_dt"),
        ),
    ],
    ids=[
        "DeepSeek V2",
        "ik_llama.cpp's DeepSeek",
        "GLM",
        "LFM2",
        "Gemma 4",
        "gpt-oss",
        "Ministral 3",
        "Mixtral",
        "Qwen3-Next",
        "Ollama's Qwen3-Next",
    ],
)
def test_an_earlier_layout_gives_the_same_bits(tmp_path, name, metadata, edit_tensors):
    """No converter wrote these files. The edits follow the source of earlier releases of Ollama and llama.cpp."""
    current = record.HERE / f"{name}.gguf"
    earlier = edited_gguf(current, tmp_path / "earlier.gguf", metadata, edit_tensors)
    np.testing.assert_array_equal(our_logprobs(earlier, TOKENS), our_logprobs(current, TOKENS))


def test_transposing_the_key_maps_of_a_float_file_takes_no_more_memory(tmp_path):
    current = record.HERE / "deepseek-v2.gguf"
    joined = edited_gguf(current, tmp_path / "joined.gguf", WHOLE_HEADS, joining_key_and_value_maps)
    first, second = (internals.models(streamed_engine(path, None)).target.backend for path in (current, joined))
    assert first.streamer.fixed_bytes == second.streamer.fixed_bytes


@pytest.mark.parametrize("kind", ["", "default"])
def test_mistral_small_has_plain_rope(tmp_path, kind):
    """Ollama writes the keys of YaRN for every Mistral 3, with empty values if the config has none."""
    source, plain = OLLAMA / "mistral3.gguf", NO_YARN_KEYS | {"mistral3.rope.scaling_beta": None}
    empty = {"mistral3.rope.scaling.type": kind, "mistral3.rope.scaling.factor": 0.0}
    first, second = (edited_gguf(source, tmp_path / f"{i}.gguf", keys) for i, keys in enumerate([plain, plain | empty]))
    np.testing.assert_array_equal(our_logprobs(first, TOKENS), our_logprobs(second, TOKENS))
    assert open_checkpoint(str(second)).architecture.layers[0].mixer.rope.frequencies == pytest.approx(
        100 ** -(np.arange(4) / 4)
    )


@pytest.mark.parametrize(
    ("name", "metadata", "edit_tensors", "cause"),
    [
        ("ollama/qwen35moe", {"qwen35moe.norm_top_k_prob": False}, dict, "norm_top_k_prob to False"),
        ("ollama/lfm2moe", {"lfm2moe.expert_gating_func": 1}, dict, "expert_gating_func to 1"),
        ("phi4", {"phi3.rope.scaling.type": "yarn"}, dict, "rope.scaling.type to 'yarn'"),
        ("phi4", {}, renaming("rope_factors_short", "other"), "lacks the tensor rope_factors_short"),
        ("lfm3", {}, renaming("rope_freqs", "other"), "lacks the tensor rope_freqs"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, name, metadata, edit_tensors, cause):
    with pytest.raises(ModelError, match=cause):
        Engine(edited_gguf(record.HERE / f"{name}.gguf", tmp_path / "model.gguf", metadata, edit_tensors), None)


def test_ollamas_first_gpt_oss_is_refused_with_advice(tmp_path):
    """Its experts have the tensor type 4, where MXFP4 is now 39."""
    entry = b"blk.0.ffn_down_exps.weight" + struct.pack("<I3Q", 3, 32, 32, 3)
    (path := tmp_path / "model.gguf").write_bytes(
        (OLLAMA / "gptoss.gguf").read_bytes().replace(entry + b"\x27", entry + b"\x04")
    )
    with pytest.raises(ModelError, match="ollama pull"):
        Engine(path, None)


def test_muse_glimmer_ends_with_its_turn_and_not_with_its_reasoning(tmp_path):
    source = record.HERE / "muse-glimmer.gguf"
    spellings = sorted(vocabulary := open_checkpoint(str(source)).tokenizer.get_vocab(), key=vocabulary.get)
    spellings[1:4] = "<|eom|>", "<|end_of_text|>", "<|eot|>"
    keys = {"tokenizer.ggml.tokens": spellings, "tokenizer.ggml.pre": "llama4"}
    assert open_checkpoint(str(edited_gguf(source, tmp_path / "model.gguf", keys))).end_tokens == {2, 3}
