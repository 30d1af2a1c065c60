"""The operations and stages of draft heads, against NumPy."""

import numpy as np
import pytest
from scipy.special import softmax

from forecheck import _core
from support.operations import PATHS, apply, chain, matrix

pytestmark = pytest.mark.parametrize("path", PATHS)
INPUTS = np.random.default_rng(0).standard_normal((200, 16)).astype(np.float16).astype(np.float32)


def two_stage_program(path, first, second):
    """`first(graph, x)` records the model's stage, and `second(graph, x, first's result)` the draft head's."""
    graph, table = _core.Graph(path), matrix(path, "f32", INPUTS)
    cached = first(graph, x := graph.embed(table))
    graph.end_stage(graph.wanted_rows(x))
    return _core.Program(graph, graph.wanted_rows(second(graph, graph.embed(table), cached)), _core.ThreadPool(2))


@pytest.mark.parametrize(
    ("view", "window", "seen"),
    [
        ("history", None, lambda slot: range(slot + 1)),
        ("after_first", None, lambda slot: range(1, slot + 1)),
        ("block", None, lambda slot: range(130)),
        ("block", 5, lambda slot: range(slot - 4, 130)),
        ("context", None, lambda slot: range(126)),
        ("context", 5, lambda slot: range(120, 126)),
    ],
)
def test_each_view(path, view, window, seen):
    def head(graph, x, stored):
        graph.store(x, x, 16, window, stored)
        return graph.attend_shared(x, stored, 0.1, view)

    model = two_stage_program(path, lambda graph, x: graph.store(x, x, 16, window), head)
    model.run(chain(range(126)))
    for slot, found in enumerate(model.run(chain(range(126, 130), start=126), 1), 126):
        keys = INPUTS[seen(slot)]
        np.testing.assert_allclose(found, softmax(0.1 * keys @ INPUTS[slot]) @ keys, atol=1e-5)


def test_a_context_is_read_no_further_back_than_its_pages_go(path):
    model = two_stage_program(
        path,
        lambda graph, x: graph.store(x, x, 16, 3),
        lambda graph, x, kept: graph.attend_shared(x, kept, 1.0, "context"),
    )
    model.run(chain(range(66)))
    assert model.release(0, 66) == 66
    keys = INPUTS[64:66]
    np.testing.assert_allclose(model.run(chain([7], start=66), 1)[0], softmax(keys @ INPUTS[7]) @ keys, atol=1e-5)


def test_a_row_recalls_its_parent_through_branches_forks_and_steps(path):
    def head(graph, x, kept):
        total = graph.add(graph.recall(kept), x)
        graph.remember(total, kept)
        return total

    model = two_stage_program(path, lambda graph, x: graph.remember(x), head)
    model.run([*chain(range(63)), (100, 0, 62, True), (101, 0, 62, True), (102, 0, 64, True)])
    model.keep(0, 63, [64, 65])
    model.fork(0, 1, 64)
    first = model.run([(5, 0, 64, True), (6, 1, 63, True), (7, 2, None, True)], 1)
    np.testing.assert_array_equal(first, [INPUTS[102] + INPUTS[5], INPUTS[101] + INPUTS[6], INPUTS[7]])
    np.testing.assert_array_equal(model.run([(8, 0, 65, True)], 1)[0], first[0] + INPUTS[8])
    with pytest.raises(ValueError, match="must be dropped"):
        model.run(chain([1], start=67))
    model.keep(0, 65, [])
    assert len(model.run(chain([1], start=65))) == 1


@pytest.mark.parametrize("weights_format", ["f16", "q8_0", "q5_0"])
def test_a_shortlist_gives_the_bits_of_the_whole_product(path, weights_format):
    rng = np.random.default_rng(1)
    weights = matrix(path, weights_format, rng.standard_normal((1000, 16)))
    graph, table = _core.Graph(path), matrix(path, "f32", INPUTS)
    graph.end_stage(graph.wanted_rows(graph.embed(table)))
    model = _core.Program(
        graph, graph.linear_listed(graph.wanted_rows(graph.embed(table)), weights), _core.ThreadPool(2)
    )
    flags, rows = rng.integers(2, size=(3, 32), dtype=np.uint8), chain(range(3))
    whole = apply(path, INPUTS[:3], lambda graph, x: graph.linear(x, weights))
    np.testing.assert_array_equal(model.run(rows, 1), whole)
    np.testing.assert_array_equal(model.run(rows, 1, flags), np.where(flags.repeat(32, 1)[:, :1000], whole, -np.inf))
    assert model.cache_bytes() == 0
    with pytest.raises(ValueError, match="a flag for each block"):
        model.run(rows, 1, flags[:, :31].copy())


def test_concat_scatter_and_a_cap_on_minus_infinity(path):
    places = [*range(62, 0, -2), -1]
    found = apply(path, INPUTS, lambda graph, x: graph.soft_cap(graph.scatter(graph.concat(x, x), places, 70), 30.0))
    expected = np.full((200, 70), -np.inf)
    expected[:, places[:-1]] = np.tile(INPUTS, 2)[:, :-1]
    np.testing.assert_allclose(found, 30 * np.tanh(expected / 30), atol=1e-4)


def test_a_stage_cannot_read_an_earlier_ones_values(path):
    graph = _core.Graph(path)
    graph.end_stage(x := graph.wanted_rows(graph.embed(matrix(path, "f32", INPUTS))))
    with pytest.raises(ValueError, match="earlier stage"):
        graph.gelu(x)
    with pytest.raises(ValueError, match="its stage's"):
        _core.Program(graph, x, _core.ThreadPool(1))
