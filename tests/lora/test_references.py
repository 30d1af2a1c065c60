"""Adapters against the logprobs that PEFT and llama.cpp gave for them, as `converted/record_lora.py` recorded."""

import functools

import numpy as np
import pytest
from safetensors.torch import load_file

from converted import record_ollama
from converted.record import CONTEXT, HERE, logprob_errors
from converted.record_lora import CONVERTED, SETTINGS, UNCONVERTED, write_base
from forecheck.backends.native import NativeRuntime
from forecheck.models.checkpoint import open_checkpoint
from forecheck.models.weights import STORED
from support.gguf_files import edited_gguf
from support.lora import LORA, RECORDINGS, factor_shapes, recordings, write_adapter
from support.models import ARCHITECTURES
from support.operations import chain

RECORDED = recordings()


def logprobs(base, adapters, tokens, weights="f32", gguf_weights=STORED):
    checkpoint = open_checkpoint(str(base))
    for adapter, scale in adapters.items():
        checkpoint = checkpoint.with_adapter(str(adapter), scale)
    backend = NativeRuntime(1).load(checkpoint, gguf_weights if checkpoint.gguf_format else weights)
    logits = backend.run(chain(tokens))[CONTEXT // 2 : -1]
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def worst_error(case, reference, base, adapters):
    return logprob_errors(logprobs(base, adapters, RECORDED[case]["tokens"]), RECORDED[case][reference]).max()


def adapter_of(case, folder):
    return write_adapter(folder / "adapter", RECORDED[case]["config"], RECORDED[case]["shapes"])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_layer_of_an_architecture(architecture, tiny_of, tmp_path):
    base = tiny_of(architecture)
    assert worst_error(architecture, "peft", base, {adapter_of(architecture, tmp_path): 1}) < 0.03
    assert worst_error(architecture, "peft", base, {}) > 0.5


@pytest.mark.parametrize("case", SETTINGS)
def test_a_setting_of_peft(case, tiny, tmp_path):
    base = write_base(case, tmp_path / "base") if SETTINGS[case][0] else tiny
    assert worst_error(case, "peft", base, {adapter_of(case, tmp_path): 1}) < 0.01


@pytest.mark.parametrize("case", [f"{name}.gguf" for name in CONVERTED])
def test_either_kind_of_adapter_on_either_kind_of_base(case, tmp_path):
    for base in (HERE / case, write_base(case, tmp_path / "base")):
        for adapter in (RECORDINGS.with_name(case), adapter_of(case, tmp_path)):
            assert worst_error(case, "peft", base, {adapter: 1}) < 0.03
            if "qwen" not in case:
                assert worst_error(case, "llama.cpp at 0.7", base, {adapter: 0.7}) < 0.03


@pytest.mark.parametrize("case", [f"{name}.gguf" for name in UNCONVERTED])
def test_pefts_adapter_on_a_gguf_base(case, tmp_path):
    assert worst_error(case, "peft", HERE / case, {adapter_of(case, tmp_path): 1}) < 0.03


def test_a_grouped_projection_which_the_converter_refuses_is_split_for_a_gguf_base(tmp_path):
    case, shapes = "qwen3next.gguf", factor_shapes("model.layers.0.linear_attn.in_proj_qkvz", 96, 32)
    adapters, tokens = {write_adapter(tmp_path / "adapter", LORA, shapes): 3}, RECORDED[case]["tokens"]
    expected = logprobs(write_base(case, tmp_path / "base"), adapters, tokens)
    assert np.abs(logprobs(HERE / case, adapters, tokens) - expected).max() < 0.05
    assert np.abs(logprobs(HERE / case, {}, tokens) - expected).max() > 0.5


@pytest.mark.parametrize("folder", [HERE, record_ollama.HERE], ids=["llama.cpp", "Ollama"])
def test_nemotrons_queries_and_keys_are_read_in_the_order_of_pefts_rows(folder, tmp_path):
    """Only llama.cpp's converter permutes them. Without RoPE, the logits show their order only under an adapter."""
    if folder == HERE:
        write_base("nemotron-moe.gguf", tmp_path)
    else:
        record_ollama.write_source("nemotron-moe", tmp_path)
    original = {name: values for file in tmp_path.glob("*.safetensors") for name, values in load_file(file).items()}
    tensors = open_checkpoint(str(folder / "nemotron-moe.gguf")).tensors()
    for name in (f"layers.1.mixer.{part}_proj.weight" for part in "qk"):
        expected = original[f"backbone.{name}"].float().ravel()
        np.testing.assert_allclose(tensors.find(f"model.{name}").vector(), expected, atol=0.005)


def test_llama_cpps_adapter_for_granite_4_without_mamba_fits_its_safetensors(tmp_path):
    """The converter gives such a model, and so its adapters, Granite 3's architecture."""
    base, random = HERE / "granite4-dense.gguf", np.random.default_rng(0)
    factors = {"a": (3, 32), "b": (open_checkpoint(str(base)).raw_config["intermediate_size"], 3)}
    tensors = {
        f"blk.0.ffn_up.weight.lora_{part}": ("f32", random.normal(0, 0.3, shape).astype(np.float32))
        for part, shape in factors.items()
    }
    template, keys = RECORDINGS.with_name("mixtral.gguf"), {"general.architecture": "granite"}
    adapters, tokens = {edited_gguf(template, tmp_path / "lora.gguf", keys, lambda _: tensors): 1}, range(CONTEXT)
    expected = logprobs(base, adapters, tokens)
    assert np.abs(logprobs(write_base(base.name, tmp_path / "base"), adapters, tokens) - expected).max() < 0.05
    assert np.abs(logprobs(base, {}, tokens) - expected).max() > 0.5


@pytest.mark.parametrize("name", ["rotated-experts", "nvfp4"])
def test_an_update_is_neither_rotated_nor_scaled_with_its_matrix(name, tmp_path):
    """The reference is a file into whose stored values the update was merged, by undoing the rotation and the scale."""
    base, index = HERE / "low_bits" / f"{name}.gguf", int(name != "nvfp4")
    layer = f"model.layers.{index}.self_attn.q_proj"
    matrix = open_checkpoint(str(base)).tensors().find(f"{layer}.weight")
    adapter = write_adapter(tmp_path / "adapter", LORA, factor_shapes(layer, *matrix.shape))
    a, b = (each.numpy() for _, each in sorted(load_file(adapter / "adapter_model.safetensors").items()))
    update = LORA["lora_alpha"] / LORA["r"] * b @ a
    if rotation := matrix.rotation:
        hadamard = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]]) / 2**0.5] * int(np.log2(rotation.size)))
        update = ((update * rotation.signs).reshape(-1, rotation.size) @ hadamard).reshape(matrix.shape)
    merged = np.float32((np.reshape(matrix.vector(), matrix.shape) + update) / matrix.scale)
    path = edited_gguf(
        base, tmp_path / "merged.gguf", {}, lambda stored: stored | {f"blk.{index}.attn_q.weight": ("f32", merged)}
    )
    runs = [(base, {adapter: 1}), (base, {}), (path, {})]
    adapted, plain, expected = (logprobs(*each, range(CONTEXT), gguf_weights="f32") for each in runs)
    assert np.abs(adapted - expected).max() < 0.03
    assert np.abs(plain - expected).max() > 0.3


def test_adapters_add_up(tmp_path):
    case = "mixtral.gguf"
    adapters = {RECORDINGS.with_name(case): 1.5, adapter_of(case, tmp_path): -0.5}
    assert worst_error(case, "peft", HERE / case, adapters) < 0.03


def test_an_update_far_below_the_quantisation_step_survives(tiny, tmp_path):
    adapters = {write_adapter(tmp_path, LORA, factor_shapes("lm_head", 268, 72)): 0.001}
    exact, quantised = (
        logprobs(tiny, adapters, range(CONTEXT), weights) - logprobs(tiny, {}, range(CONTEXT), weights)
        for weights in ("f32", "q8_0")
    )
    assert np.linalg.norm(quantised - exact) < 0.15 * np.linalg.norm(exact)
