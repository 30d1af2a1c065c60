"""Recurrent layers against transformers, and their state under trees, rejections and shared prefixes."""

import numpy as np
import pytest

from support.operations import PATHS, chain, program

pytestmark = [
    pytest.mark.parametrize("path", PATHS),
    pytest.mark.parametrize("shape", [(1, 1, 3, 5), (2, 6, 16, 40)], ids=str),  # keys, heads, key_dim, value_dim
]
TOKENS = 200


def random_inputs(shape):
    """Queries, keys, values, decays and betas, each [tokens, heads, width]."""
    (keys, heads, key_dim, value_dim), random = shape, np.random.default_rng(0)
    directions = random.normal(size=(2, TOKENS, keys, key_dim))
    directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
    gates = random.uniform(0.5, 1, (2, TOKENS, heads, 1))
    return [part.astype(np.float32) for part in (*directions, random.normal(size=(TOKENS, heads, value_dim)), *gates)]


def delta_net(path, shape, threads=2, taps=None):
    flat = [part.reshape(TOKENS, -1) for part in random_inputs(shape)]
    ends = np.cumsum([part.shape[1] for part in flat]).tolist()

    def operation(graph, x):
        columns = [graph.columns(x, start, end - start) for start, end in zip([0, *ends], ends, strict=False)]
        read = graph.delta_rule(*columns, shape[2], False)
        return graph.convolve(read, taps) if taps else read

    return program(path, np.hstack(flat), operation, threads)


def test_matches_transformers(path, shape):
    import torch
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

    queries, keys, values, decays, betas = (torch.from_numpy(part)[None] for part in random_inputs(shape))
    queries, keys = (part.repeat_interleave(shape[1] // shape[0], dim=2) for part in (queries, keys))
    expected, _ = torch_recurrent_gated_delta_rule(
        queries * shape[2] ** 0.5, keys, values, decays[..., 0].log(), betas[..., 0], None, False
    )
    actual = delta_net(path, shape).run(chain(range(TOKENS)))
    np.testing.assert_allclose(actual, expected.reshape(TOKENS, -1), rtol=0, atol=1e-5)


@pytest.mark.parametrize("count", [2, 4])
def test_a_convolution_matches_pytorch(path, shape, count):
    import torch

    random, width = np.random.default_rng(2), shape[3]
    inputs, taps = (random.normal(size=size).astype(np.float32) for size in [(TOKENS, width), (width, count)])
    actual = program(path, inputs, lambda graph, x: graph.convolve(x, taps.ravel().tolist())).run(chain(range(TOKENS)))
    expected = torch.conv1d(torch.tensor(inputs.T), torch.tensor(taps)[:, None], padding=count - 1, groups=width)
    np.testing.assert_allclose(actual, expected.T[:TOKENS], rtol=0, atol=1e-5)


def test_a_fork_at_the_min_restorable_length_holds_only_the_state(path, shape):
    model = delta_net(path, shape)
    model.run(chain(range(50)))
    model.release(0, 50)
    model.fork(0, 1, 50)
    model.keep(0, 0, [])
    assert model.cache_bytes() == 4 * shape[1] * shape[2] * (shape[3] + -shape[3] % 32)


def test_trees_rejections_and_forks_give_the_bits_of_one_chain(path, shape):
    taps = np.linspace(-1, 2, 4 * shape[1] * shape[3]).tolist()
    model, single, random = delta_net(path, shape, 3, taps), delta_net(path, shape, 1, taps), np.random.default_rng(1)

    def alone(tokens):
        single.keep(0, 0, [])
        return single.run(chain(tokens))[-1].tobytes()

    texts = {0: list(range(50))}
    model.run(chain(texts[0]))
    for step in range(1, 30):
        name = int(random.choice(list(texts)))
        text = texts[name]
        if step % 5 == 0:
            model.fork(name, step, len(text))
            texts[step] = text.copy()
        if step % 3:
            assert model.release(name, len(text)) == len(text)
        branches, rows = {len(text) - 1: []}, []  # by slot, the slots that lead to it
        for slot in range(len(text), len(text) + 8):
            parent = int(random.integers(max(len(text) - 1, slot - 2), slot))
            branches[slot] = [*branches[parent], slot]
            rows.append((int(random.integers(TOKENS)), name, parent, True))
        drafted = {slot: [rows[each - len(text)][0] for each in branch] for slot, branch in branches.items()}
        for slot, output in enumerate(model.run(rows), len(text)):
            assert output.tobytes() == alone(text + drafted[slot])
        kept = int(random.choice(list(branches)))
        model.keep(name, len(text), branches[kept])
        text += drafted[kept]


def test_a_delta_nets_memory_does_not_grow_with_the_text(path, shape):
    model, sizes = delta_net(path, shape), []
    for start in range(0, 1000, 50):
        model.run(chain(range(50), start=start))
        model.release(0, start + 50)
        sizes.append(model.cache_bytes())
    assert max(sizes) == sizes[0]
    with pytest.raises(ValueError, match="floor"):
        model.fork(0, 1, 999)


def test_a_selective_scan_matches_its_recurrence_in_float64(path, shape):
    parts = random_inputs(shape)
    widths = [part[0].size for part in parts]

    def operation(graph, x):
        return graph.selective_scan(*(graph.columns(x, sum(widths[:i]), widths[i]) for i in range(5)), shape[2])

    actual = program(path, np.hstack([part.reshape(TOKENS, -1) for part in parts]), operation).run(chain(range(TOKENS)))
    state, group = np.zeros(shape[1:]), shape[1] // shape[0]
    for found, queries, keys, values, decays, steps in zip(actual, *parts, strict=True):
        state = decays[..., None] * state + np.einsum("hk,hv->hkv", keys.repeat(group, 0), steps * values)
        np.testing.assert_allclose(found, np.einsum("hk,hkv->hv", queries.repeat(group, 0), state).ravel(), atol=1e-5)
