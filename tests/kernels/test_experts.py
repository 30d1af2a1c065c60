"""Routing and the experts' products, against float64 and against dense products."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from support.operations import PATHS, apply, chain, matrix, program

pytestmark = pytest.mark.parametrize("path", PATHS)
EXPERTS, TOP_K, WIDTH, OUTPUTS, PADDED = 7, 3, 50, 40, 64
RANDOM = np.random.default_rng(0)
INPUTS = RANDOM.normal(size=(60, WIDTH)).astype(np.float32)
WEIGHTS = np.pad(RANDOM.normal(size=(EXPERTS, OUTPUTS, WIDTH)), [(0, 0), (0, PADDED - OUTPUTS), (0, 0)])
BIAS, SCALES = RANDOM.normal(size=(EXPERTS, PADDED)), RANDOM.uniform(0.5, 2, EXPERTS)
CHOSEN = np.argsort(-INPUTS[:, :EXPERTS], kind="stable")[:, :TOP_K]


def route(graph, x, renormalise=True):
    return graph.route(graph.columns(x, 0, EXPERTS), TOP_K, renormalise, SCALES.tolist())


def products(path, weights_format, bias=()):
    packed = matrix(path, weights_format, WEIGHTS.reshape(-1, WIDTH))
    return lambda graph, x, routing: graph.expert_linear(x, routing, packed, list(bias))


@pytest.mark.parametrize("renormalise", [True, False])
def test_a_mixture_matches_float64(path, renormalise):
    def mixture(graph, x):
        routing = route(graph, x, renormalise)
        return graph.combine(products(path, "f32", BIAS.ravel().tolist())(graph, x, routing), routing, OUTPUTS)

    shares = np.take_along_axis(softmax(INPUTS[:, :EXPERTS].astype(np.float64), 1), CHOSEN, 1)
    shares = SCALES[CHOSEN] * (shares / shares.sum(1, keepdims=True) if renormalise else shares)
    results = np.einsum("rkoi,ri->rko", WEIGHTS[CHOSEN], INPUTS) + BIAS[CHOSEN]
    expected = np.einsum("rk,rko->ro", shares, results)[:, :OUTPUTS]
    np.testing.assert_allclose(apply(path, INPUTS, mixture), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("weights_format", ["q8_0", "q4_0", "bf16"])
def test_in_any_batch_an_expert_gives_the_bits_of_a_dense_product(path, weights_format):
    dense = apply(path, INPUTS, lambda g, x: g.linear(x, matrix(path, weights_format, WEIGHTS.reshape(-1, WIDTH))))
    expected = np.take_along_axis(dense.reshape(-1, EXPERTS, PADDED), CHOSEN[..., None], 1)
    sparse = program(path, INPUTS, lambda g, x: products(path, weights_format)(g, x, route(g, x)), threads=3)
    for size in (1, 2, 5, 17, 60):
        rows = np.random.default_rng(size).permutation(60)[:size].tolist()
        assert sparse.run(chain(rows, sequence=size)).tobytes() == expected[rows].tobytes()


@pytest.mark.parametrize("renormalise", [True, False])
def test_biases_choose_the_experts_and_do_not_weigh_them(path, renormalise):
    scores = expit(INPUTS[:, :EXPERTS])
    chosen = np.argsort(-(scores + BIAS[:, 0] / 4))[:, :TOP_K]
    shares = np.take_along_axis(scores, chosen, 1)
    expected = np.hstack([chosen, 2.5 * shares / (shares.sum(1, keepdims=True) if renormalise else 1)])

    def operation(graph, x):
        keys = graph.affine(x, [1.0] * EXPERTS, (BIAS[:, 0] / 4).tolist())
        return graph.route_by_keys(keys, x, TOP_K, 0.0 if renormalise else None, 2.5)

    found = apply(path, scores, operation)
    assert (chosen != CHOSEN).any()
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def route_by_keys(graph, x):
    return graph.route_by_keys(keys := graph.columns(x, 0, EXPERTS), keys, TOP_K, None, 1.0)


def route_in_groups(graph, x):
    scores = graph.columns(x, 0, 8)
    return graph.route_by_keys(graph.mask_groups(scores, 4, 2), scores, TOP_K, None, 1.0)


def test_groups_are_ranked_by_their_two_largest_keys(path):
    groups = INPUTS[:, :20].reshape(-1, 5, 4)
    ranks = np.argsort(np.argsort(-np.sort(groups)[..., -2:].sum(-1)))
    expected = np.where(ranks[..., None] < 2, groups, np.finfo(np.float32).min).reshape(-1, 20)
    assert (apply(path, INPUTS[:, :20], lambda g, x: g.mask_groups(x, 5, 2)) == expected.astype(np.float32)).all()


@pytest.mark.parametrize("route", [route, route_by_keys, route_in_groups])
def test_routing_breaks_ties_by_index_and_passes_nan_on(path, route):
    assert apply(path, np.ones((1, WIDTH)), route)[0, :TOP_K].tolist() == [0, 1, 2]

    def poisoned(graph, x):
        return route(graph, graph.affine(x, [1.0] * WIDTH, [0.0] * 6 + [float("nan")] * (WIDTH - 6)))

    assert np.isnan(apply(path, INPUTS, poisoned)[:, TOP_K:]).all()
