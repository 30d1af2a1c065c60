"""Adapters against the logprobs that PEFT and llama.cpp gave for them, as `converted/record_lora.py` recorded."""

import numpy as np
import pytest

from converted.record import CONTEXT, HERE, logprob_errors
from converted.record_lora import CONVERTED, SETTINGS, UNCONVERTED, write_base
from forecheck.backends.native import NativeRuntime
from forecheck.models.checkpoint import open_checkpoint
from forecheck.models.weights import STORED
from support.lora import LORA, RECORDINGS, factor_shapes, recordings, write_adapter
from support.models import ARCHITECTURES
from support.operations import chain

RECORDED = recordings()


def logprobs(base, adapters, tokens, weights="f32"):
    checkpoint = open_checkpoint(str(base))
    for adapter, scale in adapters.items():
        checkpoint = checkpoint.with_adapter(str(adapter), scale)
    backend = NativeRuntime(1).load(checkpoint, STORED if checkpoint.gguf_format else weights)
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
