"""Attention over an indexer's choice: against float64, against full attention, and in trees and batches."""

import numpy as np
import pytest
from scipy.special import softmax

from support.operations import PATHS, chain, program

HEADS, KV_HEADS, DIM, INDEX_HEADS, INDEX_DIM = 14, 2, 12, 2, 20
WIDTHS = [HEADS * DIM, KV_HEADS * DIM, KV_HEADS * DIM, INDEX_HEADS * INDEX_DIM, INDEX_DIM]
STARTS = np.cumsum([0, *WIDTHS[:-1]]).tolist()
INPUTS = np.random.default_rng(0).normal(size=(420, sum(WIDTHS))).astype(np.float32)
INPUTS[:, STARTS[3] :] = INPUTS[:, STARTS[3] :].round()  # The index's scores are exact, and many are equal.


def attention(path, blocks, cache="f16", threads=2, inputs=INPUTS):
    """`blocks` is their size and how many are chosen, or None for full attention."""

    def operation(graph, x):
        parts = [graph.columns(x, start, width) for start, width in zip(STARTS, WIDTHS, strict=True)]
        if blocks is None:
            return graph.attend(*parts[:3], DIM, DIM**-0.5)
        return graph.attend_indexed(*parts[:3], DIM, DIM**-0.5, *parts[3:], *blocks)

    return program(path, inputs, operation, threads, cache=cache)


def chosen_tokens(position, size, top):
    queries, keys = INPUTS[position, STARTS[3] : STARTS[4]], INPUTS[size - 1 : position + 1 : size, STARTS[4] :]
    scores = (keys @ queries.reshape(INDEX_HEADS, -1).T).clip(0).sum(1)
    blocks = np.sort(np.argsort(-scores, kind="stable")[:top])
    return [*(blocks[:, None] * size + np.arange(size)).ravel(), *range(len(keys) * size, position + 1)]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("blocks", [(4, 70), (3, 90), (1, 5), (7, 1)], ids=str)
def test_matches_float64(path, blocks):
    actual = attention(path, blocks).run(chain(range(len(INPUTS))))
    queries, keys, values = (part.reshape(len(INPUTS), -1, DIM) for part in np.split(INPUTS, STARTS[1:], 1)[:3])
    keys, values = (x.astype(np.float16).astype(np.float64).repeat(HEADS // KV_HEADS, 1) for x in (keys, values))
    for position in range(0, len(INPUTS), 5):
        seen = chosen_tokens(position, *blocks)
        weights = softmax(np.einsum("hd,khd->hk", queries[position], keys[seen]) * DIM**-0.5, axis=1)
        np.testing.assert_allclose(actual[position], np.einsum("hk,khd->hd", weights, values[seen]).ravel(), atol=1e-5)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("cache", ["f16", "int8"])
def test_a_row_has_the_bits_of_full_attention_over_its_chosen_tokens(path, cache):
    actual = attention(path, (4, 70), cache).run(chain(range(len(INPUTS))))
    for position in (0, 63, 257, 282, 284, 350, 418):  # Blocks are dropped from 283 on.
        seen = chosen_tokens(position, 4, 70)
        np.testing.assert_array_equal(actual[position], attention(path, None, cache).run(chain(seen))[-1])


@pytest.mark.parametrize("cache", ["f16", "int8"])
@pytest.mark.parametrize("trunk", [6, 61])
def test_trees_and_batches_change_no_bit(cache, trunk):
    def alone(tokens):
        return attention(PATHS[0], (4, 2), cache, threads=1).run(chain(tokens))

    random, shared = np.random.default_rng(trunk), attention(PATHS[0], (4, 2), cache)
    shared.run(chain(range(trunk)))
    rows, slots = [], {trunk - 1: []}  # each slot's branch
    for slot in range(trunk, trunk + 40):
        parent = int(random.integers(max(trunk - 1, slot - 4), slot))
        rows.append((slot + 100, 0, parent, True))
        slots[slot] = [*slots[parent], slot]
    texts = {slot: [*range(trunk), *(each + 100 for each in branch)] for slot, branch in slots.items()}
    actual = shared.run(chain([7, 8, 9], sequence=1) + rows)
    np.testing.assert_array_equal(actual[:3], alone([7, 8, 9]))
    np.testing.assert_array_equal(actual[3:], [alone(texts[slot])[-1] for slot in range(trunk, trunk + 40)])

    shared.keep(0, trunk, slots[trunk + 39])
    kept, more = texts[trunk + 39], list(range(300, 320))
    np.testing.assert_array_equal(shared.run(chain(more, start=len(kept))), alone(kept + more)[len(kept) :])


def test_scores_that_are_not_numbers_still_give_a_choice():
    inputs = INPUTS.copy()
    inputs[::3, STARTS[3] :] *= np.float32(1e30)  # Their products are infinite, with either sign.
    assert np.isfinite(attention(PATHS[0], (2, 9), inputs=inputs).run(chain(range(200)))).all()


@pytest.mark.parametrize("blocks", [(0, 1), (4, 0), (2**25, 1)])
def test_no_blocks_are_refused(blocks):
    with pytest.raises(ValueError, match="choose some blocks"):
        attention(PATHS[0], blocks)
