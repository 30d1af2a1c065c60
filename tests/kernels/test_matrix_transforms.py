"""Matrices whose rows have scales or expect rotated inputs, against plain matrices of the same values."""

import numpy as np
import pytest
from scipy.linalg import block_diag, hadamard

from support.operations import PATHS, apply, chain, dequantised_rows, matrix, program

pytestmark = pytest.mark.parametrize("path", PATHS)
ROWS, COLUMNS = 96, 384
RANDOM = np.random.default_rng(0)
STORED, INPUTS = RANDOM.normal(size=(ROWS, COLUMNS)), RANDOM.normal(size=(30, COLUMNS))
SIGNS, ORDER = RANDOM.choice([-1.0, 1.0], COLUMNS), RANDOM.permutation(COLUMNS).tolist()
SCALED_ROWS = [(0, 5, 0.5), (5, 40, -3.0), (70, 96, 7.0)]
every_rotation = pytest.mark.parametrize(
    ("size", "order"), [(8, []), (128, []), (64, ORDER)], ids=["8", "128", "order"]
)


def transformed(path, weights_format, size, order):
    packed = matrix(path, weights_format, STORED)
    packed.set_rotation(size, SIGNS.tolist(), order)
    for rows in SCALED_ROWS:
        packed.scale_rows(*rows)
    return packed


def plain_values(size, order):
    rotation = block_diag(*[hadamard(size) / size**0.5] * (COLUMNS // size)) * SIGNS
    values = STORED @ rotation @ np.eye(COLUMNS)[order or slice(None)]
    for first, end, factor in SCALED_ROWS:
        values[first:end] *= factor
    return values


@every_rotation
def test_products_experts_and_embeddings_have_the_plain_values(path, size, order):
    packed, values = transformed(path, "f32", size, order), plain_values(size, order)
    np.testing.assert_allclose(dequantised_rows(path, packed, ROWS), values, atol=1e-5)
    dense = apply(path, INPUTS, lambda graph, x: graph.linear(x, packed))
    np.testing.assert_allclose(dense, INPUTS @ values.T, atol=1e-3)

    def best_expert(graph, x):
        return graph.expert_linear(x, graph.route(graph.columns(x, 0, 3), 1, True, [1.0] * 3), packed, [])

    expected = dense.reshape(len(INPUTS), 3, -1)[range(len(INPUTS)), INPUTS[:, :3].argmax(1)]
    np.testing.assert_array_equal(apply(path, INPUTS, best_expert), expected)


@every_rotation
def test_a_row_is_the_same_in_any_batch_and_however_threads_divide_it(path, size, order):
    packed = transformed(path, "q4_0", size, order)
    alone, together = (program(path, INPUTS, lambda g, x: g.linear(g.add(x, x), packed), n) for n in (1, 7))
    expected = np.vstack([alone.run(chain([row], sequence=row)) for row in range(len(INPUTS))])
    for count in (1, 5, 30):
        assert together.run(chain(range(count), sequence=count)).tobytes() == expected[:count].tobytes()


@pytest.mark.parametrize(
    "change",
    [
        lambda packed: packed.scale_rows(-1, 5, 2.0),
        lambda packed: packed.scale_rows(90, 97, 2.0),
        lambda packed: [packed.scale_rows(0, end, 2.0) for end in (5, 9)],
        lambda packed: packed.set_rotation(0, SIGNS.tolist(), []),
        lambda packed: packed.set_rotation(96, SIGNS.tolist(), []),
        lambda packed: packed.set_rotation(256, SIGNS.tolist(), []),
        lambda packed: packed.set_rotation(64, [1.0], []),
        lambda packed: packed.set_rotation(64, SIGNS.tolist(), [0]),
        lambda packed: packed.set_rotation(64, SIGNS.tolist(), [COLUMNS] * COLUMNS),
    ],
)
def test_a_transform_that_does_not_fit_is_refused(path, change):
    with pytest.raises(ValueError, match=r"scaled rows|rotation"):
        change(matrix(path, "f32", STORED))
