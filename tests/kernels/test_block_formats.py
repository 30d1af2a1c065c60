"""GGUF's block formats on every kernel path, against the gguf package and float64."""

import functools

import gguf
import numpy as np
import pytest

from forecheck import _core
from support.block_layouts import F16_OFFSETS, block_sizes, dequantise
from support.numbers import edge_case_rows, quantised_inputs, rounds_by_quads
from support.operations import PATHS, PREQUANTISED_FORMATS, apply, chain, dequantised_rows, gguf_matrix, matrix, program

pytestmark = pytest.mark.parametrize("path", PATHS)
every_format = pytest.mark.parametrize("name", ["q8_0", "q5_0", "q4_0", *PREQUANTISED_FORMATS])


def random_blocks(name, rows, columns):
    """Bytes [rows, row bytes] and their values. The first rows have the most extreme codes and scales."""
    random, (block_columns, block_bytes) = np.random.default_rng(0), block_sizes(name)
    blocks = random.integers(256, size=(rows, columns // block_columns, block_bytes), dtype=np.uint8)
    blocks[:4] = np.array([0xFF, 0x00, 0x80, 0x7F], np.uint8)[:, None, None]
    for start in F16_OFFSETS.get(name, [0]):
        halves = random.normal(size=(*blocks.shape[:2], 1)) * 10.0 ** random.integers(-7, 4, (rows, 1, 1))
        blocks[..., start : start + 2] = halves.astype(np.float16).view(np.uint8)
    if name == "mxfp4":
        blocks[..., 0] = random.integers(100, 140, (rows, 1)) + blocks[..., 0] % 4
    if name == "nvfp4":
        blocks[..., :4] %= 0x7F
    if name == "iq1_m":  # This nibble is the top of the f16 scale.
        blocks[..., 55] &= 0xBF
    return blocks.reshape(rows, -1), dequantise(blocks.reshape(rows, -1), name)


@every_format
def test_the_stored_values_and_size_are_kept(path, name):
    blocks, values = random_blocks(name, 96, 768)
    np.testing.assert_array_equal(dequantised_rows(path, gguf_matrix(path, name, blocks, 768), 96), values)
    as_packed = random_blocks("pq2_0", 96, 768)[0] if name in ("tq1_0", "tq2_0", "ptq1_0") else blocks
    assert _core.packed_bytes(path, name, 96, 768) == as_packed.nbytes


@every_format
@pytest.mark.parametrize(("outputs", "columns"), [(5, 256), (70, 1280)])
def test_product_matches_float64(path, name, outputs, columns):
    (blocks, values), inputs = (
        random_blocks(name, outputs, columns),
        edge_case_rows(np.random.default_rng(1), 13, columns),
    )
    actual = apply(path, inputs, lambda graph, x: graph.linear(x, gguf_matrix(path, name, blocks, columns)))

    seen = quantised_inputs(inputs, path, name)
    # A scaled level and a minimum may cancel, so the rounding follows a block's largest weights.
    largest = np.abs(values).reshape(outputs, -1, 256).max(-1).repeat(256, axis=1)
    additions = 2 * columns // 32 + 4
    assert (np.abs(actual - seen @ values.T) <= additions * 2.0**-24 * (np.abs(seen) @ largest.T)).all()


@every_format
@pytest.mark.parametrize(("columns", "sizes"), [(512, range(1, 13)), (2816, [25, 29])], ids=["small", "unpacked"])
def test_a_row_is_the_same_in_any_batch_and_on_any_vector_path(path, name, columns, sizes):
    random, (blocks, _) = np.random.default_rng(2), random_blocks(name, 70, columns)
    inputs = edge_case_rows(random, max(sizes), columns)

    def product(path, threads):
        return program(path, inputs, lambda g, x: g.linear(x, gguf_matrix(path, name, blocks, columns)), threads)

    reference = path if any(rounds_by_quads(each, name) for each in (path, PATHS[0])) else PATHS[0]
    alone, together = product(reference, 1), product(path, 3)
    expected = np.vstack([alone.run(chain([row], sequence=row)) for row in range(len(inputs))])
    for size in sizes:
        rows = random.permutation(len(inputs))[:size].tolist()
        assert together.run(chain(rows, sequence=size)).tobytes() == expected[rows].tobytes()


@every_format
def test_an_overflow_in_the_inputs_reaches_only_its_own_row(path, name):
    (blocks, _), inputs = random_blocks(name, 5, 512), np.ones((3, 512))
    inputs[1, 300] = 3e38
    outputs = apply(path, inputs, lambda g, x: g.linear(g.add(x, x), gguf_matrix(path, name, blocks, 512)))
    assert np.isfinite(outputs).tolist() == [[True] * 5, [False] * 5, [True] * 5]


@functools.cache
def gated_layer(path, rows):
    """Inputs [rows, 256], a gated layer as an operation, and its outputs [rows, 1280]."""
    random = np.random.default_rng(4)
    inputs, weights = random.normal(size=(rows, 256)), matrix(path, "q8_0", random.normal(size=(2560, 256)))

    def gated(graph, x):
        both = graph.linear(x, weights)
        return graph.silu_gate(graph.columns(both, 0, 1280), graph.columns(both, 1280, 1280))

    return inputs, gated, apply(path, inputs, gated)


@every_format
@pytest.mark.parametrize("rows", [1, 5, 40])
def test_inputs_that_threads_round_in_pieces_equal_those_rounded_whole(path, name, rows):
    """Threads divide the columns of a matmul's input, and must not cut a block that shares a scale."""
    (inputs, gated, hidden), (blocks, _) = gated_layer(path, rows), random_blocks(name, 40, 1280)

    def second(graph, x):
        return graph.linear(x, gguf_matrix(path, name, blocks, 1280))

    expected = apply(path, hidden, second)
    fused = program(path, inputs, lambda graph, x: second(graph, gated(graph, x)), threads=7)
    assert fused.run(chain(range(rows))).tobytes() == expected.tobytes()


@every_format
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_scale_that_is_not_finite_is_reported(path, name, value):
    for start in F16_OFFSETS.get(name, [0]):
        blocks, _ = random_blocks(name, 5, 256)
        blocks[4, start : start + 2] = np.array([value], np.float16).view(np.uint8)
        assert not _core.Matrix(path, name, 5, 256).fill(0, blocks, name)


@pytest.mark.parametrize(
    ("name", "changes"), [("nvfp4", {2: 0x7F}), ("nvfp4", {3: 0x80}), ("iq1_m", {53: 0xC0, 55: 0x70})]
)
def test_a_scale_of_another_kind_that_is_no_number_is_reported(path, name, changes):
    blocks, _ = random_blocks(name, 5, 256)
    blocks[4, list(changes)] = list(changes.values())
    assert not _core.Matrix(path, name, 5, 256).fill(0, blocks, name)


def test_the_ends_of_mxfp4s_exponents(path):
    blocks = np.full((3, 17), 0x22, np.uint8)
    blocks[:, 0] = 0, 2, 254
    assert dequantised_rows(path, gguf_matrix(path, "mxfp4", blocks, 32), 3)[:, 0].tolist() == [0, 2.0**-125, 2.0**127]
    blocks[1, 0] = 255
    assert not _core.Matrix(path, "mxfp4", 3, 32).fill(0, blocks, "mxfp4")


def test_q8_0_converts_as_its_values_do(path):
    blocks = gguf.quantize(edge_case_rows(np.random.default_rng(3), 30, 96), gguf.GGMLQuantizationType.Q8_0)
    converted = _core.Matrix(path, "q4_0", len(blocks), 96)
    assert converted.fill(0, blocks, "q8_0")
    expected = matrix(path, "q4_0", gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0))
    np.testing.assert_array_equal(
        dequantised_rows(path, converted, len(blocks)), dequantised_rows(path, expected, len(blocks))
    )


@pytest.mark.parametrize(
    ("name", "columns", "source", "row_bytes"),
    [("q4_k", 256, "f32", 1024), ("q4_k", 128, "q4_k", 72), ("q8_0", 32, "q5_0", 22)],
)
def test_a_fill_that_needs_a_missing_conversion_or_part_of_a_block_is_refused(path, name, columns, source, row_bytes):
    with pytest.raises(ValueError, match=r"no conversion|whole blocks"):
        _core.Matrix(path, name, 1, columns).fill(0, np.zeros((1, row_bytes), np.uint8), source)
