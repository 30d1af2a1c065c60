"""Packing and products on every kernel path, against the gguf package, PyTorch and float64."""

import gguf
import numpy as np
import pytest
import torch

from forecheck import _core
from forecheck.models.weights import FORMATS
from support.numbers import edge_case_rows, quantised_inputs, rounds_by_quads
from support.operations import PATHS, apply, chain, dequantised_rows, matrix, program

pytestmark = [pytest.mark.parametrize("path", PATHS)]
every_format = pytest.mark.parametrize("weights_format", FORMATS)


def stored(values, weights_format):
    """What a format keeps of float32 values [rows, columns], according to PyTorch or the gguf package."""
    if not weights_format.startswith("q"):
        dtype = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}[weights_format]
        return torch.from_numpy(values).to(dtype).float().numpy()
    kind = gguf.GGMLQuantizationType[weights_format.upper()]
    padded = np.pad(values, [(0, 0), (0, -values.shape[1] % 32)])
    return gguf.dequantize(gguf.quantize(padded, kind), kind)[:, : values.shape[1]]


@every_format
@pytest.mark.parametrize("columns", [32, 45, 256])
def test_packing_keeps_what_the_format_defines(path, weights_format, columns):
    values = edge_case_rows(np.random.default_rng(0), 70, columns)
    unpacked = apply(path, values, lambda graph, x: x, input_format=weights_format)
    np.testing.assert_array_equal(unpacked, stored(values, weights_format))


@pytest.mark.parametrize(("source", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.float16)])
def test_every_finite_16_bit_value_is_read_exactly(path, source, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    values = values[values.isfinite()].reshape(-1, 128)
    packed = _core.Matrix(path, source, *values.shape)
    assert packed.fill(0, values.view(torch.uint8).numpy(), source)
    np.testing.assert_array_equal(dequantised_rows(path, packed, len(values)), values.float().numpy())


@every_format
@pytest.mark.parametrize(("outputs", "columns"), [(1, 7), (57, 100), (120, 2048)])
def test_product_matches_float64(path, weights_format, outputs, columns):
    random = np.random.default_rng(1)
    weights, inputs = edge_case_rows(random, outputs, columns), edge_case_rows(random, 21, columns)
    actual = apply(path, inputs, lambda graph, x: graph.linear(x, matrix(path, weights_format, weights)))

    kept = stored(weights, weights_format).astype(np.float64)
    rounded = quantised_inputs(inputs, path, weights_format)
    seen = rounded if weights_format.startswith("q") else inputs.astype(np.float64)
    # Each addition may lose half a last place of the running total.
    additions = columns // 32 + 4 if weights_format.startswith("q") else columns + 1
    assert (np.abs(actual - seen @ kept.T) <= additions * 2.0**-24 * (np.abs(seen) @ np.abs(kept.T))).all()


@pytest.mark.parametrize(("degrees_of_freedom", "limit_by_quads"), [(2, 0.5), (5, 0.9), (1000, 1.15)])
def test_input_rounding_error_against_gguf_q8_0(path, degrees_of_freedom, limit_by_quads):
    """Quads are finer on heavy tails, which activations have, and a little coarser on normal values."""
    inputs = np.random.default_rng(3).standard_t(degrees_of_freedom, (200, 256)).astype(np.float32)
    identity = matrix(path, "q8_0", 127 * np.eye(256))
    seen = apply(path, inputs, lambda graph, x: graph.linear(x, identity)) / 127
    limit = limit_by_quads if rounds_by_quads(path, "q8_0") else 1.01
    assert np.linalg.norm(seen - inputs) <= limit * np.linalg.norm(stored(inputs, "q8_0") - inputs)


@pytest.mark.parametrize("weight", [127, -127])
def test_no_sum_of_the_largest_weights_overflows(path, weight):
    """Every input has one sign, and many round upwards."""
    inputs = np.random.default_rng(4).uniform(0.5, 1, (500, 32)).astype(np.float32) * np.repeat([[1], [-1]], 250, 0)
    weights = matrix(path, "q8_0", np.full((1, 32), weight))
    actual = apply(path, inputs, lambda graph, x: graph.linear(x, weights))[:, 0]
    np.testing.assert_allclose(actual, weight * inputs.sum(1), rtol=0.01)


@every_format
def test_a_row_is_the_same_in_any_batch(path, weights_format):
    random = np.random.default_rng(2)
    weights, inputs = matrix(path, weights_format, random.normal(size=(100, 200))), edge_case_rows(random, 32, 200)
    alone, together = (program(path, inputs, lambda g, x: g.linear(x, weights), threads) for threads in (1, 3))
    expected = np.vstack([alone.run(chain([row], sequence=row)) for row in range(len(inputs))])
    for size in range(1, len(inputs) + 1):
        rows = random.permutation(len(inputs))[:size].tolist()
        assert together.run(chain(rows, sequence=size)).tobytes() == expected[rows].tobytes()


@every_format
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_weights_that_are_not_finite_are_reported(path, weights_format, value):
    values = np.ones((2, 40), np.float32)
    values[1, 37] = value
    assert not _core.Matrix(path, weights_format, 2, 40).fill(0, values.view(np.uint8), "f32")


@pytest.mark.parametrize("weights_format", ["q8_0", "q4_0", "q5_0", "f16"])
def test_weights_too_large_for_the_format_are_reported(path, weights_format):
    values = np.full((1, 32), 1e8, np.float32)
    assert not _core.Matrix(path, weights_format, 1, 32).fill(0, values.view(np.uint8), "f32")


@every_format
def test_an_overflow_in_the_inputs_reaches_the_output(path, weights_format):
    inputs = np.ones((1, 32))
    inputs[0, 5] = 3e38
    weights = matrix(path, weights_format, np.ones((1, 32)))
    assert not np.isfinite(apply(path, inputs, lambda graph, x: graph.linear(graph.add(x, x), weights))).any()
