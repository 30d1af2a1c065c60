"""Rotated matrices, 1-bit and 2-bit blocks, and NVFP4, in files from llama.cpp's converter and against its logprobs."""

import json
import struct

import numpy as np
import pytest

from converted.record import CONTEXT, TEXT, logprob_errors, our_logprobs
from converted.record_low_bits import CASES, HERE
from forecheck import Engine, ModelError
from forecheck.models.checkpoint import open_checkpoint
from forecheck.models.weights import STORED
from support.block_layouts import block_sizes, dequantise
from support.gguf_files import edited_gguf
from support.scripts import fix_costs, outcome
from support.streaming import cache_stats, streamed_engine

SEEDED = {"seed": 0, "temperature": 2, "max_tokens": 30, "ignore_eos": True, "logprobs": 2}
QUERIES = "model.layers.1.self_attn.q_proj.weight"


def retyped(folder, matrix, number):
    """A copy of the quantised file, in which one matrix claims another tensor type."""
    data, name = bytearray((HERE / "rotated.gguf").read_bytes()), f"{matrix}.weight".encode()
    struct.pack_into("<I", data, data.rindex(name) + len(name) + 4 + 2 * 8, number)
    (folder / "model.gguf").write_bytes(data)
    return folder / "model.gguf"


@pytest.mark.parametrize("name", CASES)
def test_logprobs_are_those_of_llama_cpp(name):
    """llama.cpp ran the same values as floats. The stored formats add the error of rounding the inputs to 8 bits."""
    path, recorded = HERE / f"{name}.gguf", json.loads((HERE / f"{name}.json").read_text())
    as_floats, as_stored = (
        logprob_errors(our_logprobs(path, recorded["tokens"], weights_format=each), recorded["logprobs"])
        for each in ("f32", STORED)
    )
    assert as_floats.max() < 0.01
    assert np.median(as_stored) < 0.06


@pytest.mark.parametrize("name", CASES)
def test_streaming_and_speculation_change_no_bit(name):
    path = HERE / f"{name}.gguf"
    expected = outcome(Engine(path, None).generate(TEXT, speculation="off", **SEEDED))
    result = fix_costs(Engine(path, HERE / "rotated.gguf")).generate(TEXT, speculation=3, **SEEDED)
    assert result.stats.drafted
    assert outcome(result) == expected
    streamed = streamed_engine(path, None)
    assert outcome(streamed.generate(TEXT, **SEEDED)) == expected
    assert cache_stats(streamed).read_bytes


@pytest.mark.parametrize(("number", "name"), [(142, "pq2_0"), (143, "ptq1_0")])
def test_the_types_of_prismml_are_read_by_their_numbers(tmp_path, number, name):
    """These blocks are smaller than Q2_0's, so the file's bytes can be read as them."""
    tensor = open_checkpoint(str(retyped(tmp_path, "blk.1.attn_q", number))).tensors().get(QUERIES, 128, 128)
    ((_, stored),) = tensor.chunks()
    assert stored.shape == (128, block_sizes(name)[1])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(next(tensor.float_chunks())[1], dequantise(stored, name))


def test_the_first_ternary_bonsai_files_are_refused_by_name(tmp_path):
    """Their Q2_0 has larger blocks with fewer scales, so each tensor seems to run into the next."""
    with pytest.raises(ModelError, match="PrismML's first Q2_0"):
        open_checkpoint(str(retyped(tmp_path, "blk.0.ffn_up", 42)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": None}, "lacks prism.hadamard.version"),
        ({"transform": "other"}, "transform to 'other'"),
        ({"axis": "output"}, "axis to 'output'"),
        ({"sign_mode": "seeded"}, "sign_mode to 'seeded'"),
        ({"seed": 1}, "seed to 1"),
        ({"block_size": 24}, "block_size must be a power of two"),
        ({"block_size": 64}, "block_size must be a divisor of 32"),
        ({"sign_widths": [0]}, "sign_widths must be a list of sizes"),
        ({"sign_widths": [16], "sign_values": [1] * 15}, "sign_values must be a list of 16"),
        ({"sign_widths": [16], "sign_values": [2] * 16}, "one run of 1 and -1"),
        ({"sign_widths": [16, 16], "sign_values": [1] * 32}, "one run of 1 and -1"),
        ({"sign_widths": [16], "sign_values": [1] * 16}, "sign_widths lacks 32"),
        ({"weight_names": ["blk.9.attn_q.weight"]}, "lists 'blk.9.attn_q.weight'"),
        ({"weight_names": ["blk.0.ssm_conv1d.weight"]}, "lists 'blk.0.ssm_conv1d.weight'"),
    ],
)
def test_a_rotation_that_is_not_understood_is_refused(tmp_path, changes, message):
    metadata = {f"prism.hadamard.{key}": value for key, value in changes.items()}
    with pytest.raises(ModelError, match=message):
        open_checkpoint(str(edited_gguf(HERE / "rotated-experts.gguf", tmp_path / "model.gguf", metadata)))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("blk.0.ffn_up_exps.scale", [1.0], r"ffn_up_exps.scale has the shape \(1,\)"),
        ("blk.0.attn_q.scale", [np.nan], "attn_q.scale holds NaN"),
        ("blk.0.attn_norm.scale", [2.0], "'blk.0.attn_norm.scale', which is not supported"),
    ],
)
def test_a_bad_scale_is_refused(tmp_path, name, values, message):
    def edit(tensors):
        return tensors | {name: ("f32", np.float32(values))}

    with pytest.raises(ModelError, match=message):
        Engine(edited_gguf(HERE / "nvfp4.gguf", tmp_path / "model.gguf", edit_tensors=edit), None)


@pytest.mark.parametrize(
    ("name", "parts"),
    [("deepseek-v3", ("attn_k_b", "attn_v_b", "ffn_gate_inp")), ("nemotron-moe", ("ssm_in", "ssm_out", "ssm_conv1d"))],
)
def test_a_scale_applies_to_heads_maps_routers_and_mamba(tmp_path, name, parts):
    def scaling(tensors):
        for key in [key for key in tensors if key.endswith(tuple(f"{part}.weight" for part in parts))]:
            kind, values = tensors[key]
            tensors |= {key: (kind, values * -2), key.replace(".weight", ".scale"): ("f32", np.float32([-0.5]))}
        return tensors

    plain, tokens = HERE.parent / f"{name}.gguf", range(CONTEXT)
    scaled = edited_gguf(plain, tmp_path / "model.gguf", edit_tensors=scaling)
    assert scaled.read_bytes().count(b".scale") >= len(parts)
    np.testing.assert_allclose(our_logprobs(scaled, tokens), our_logprobs(plain, tokens), atol=1e-4)
