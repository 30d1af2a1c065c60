"""Far more threads than cores, which is where `make sanitize` finds races."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from forecheck import _core
from support.operations import PATHS, chain, dequantised_rows, matrix

PATH = PATHS[0]
INPUTS, WEIGHTS = np.random.default_rng(0).normal(size=(2, 256, 256)).astype(np.float32)


def layer(pool):
    graph = _core.Graph(PATH)
    x = graph.linear(graph.embed(matrix(PATH, "f16", INPUTS)), matrix(PATH, "q8_0", WEIGHTS))
    x = graph.attend(x, graph.columns(x, 0, 64), graph.columns(x, 64, 64), 16, 0.01)
    return _core.Program(graph, graph.wanted_rows(graph.gelu(x)), pool)


@pytest.mark.parametrize("threads", [5, 32])
def test_callers_fork_and_roll_back_two_programs_on_one_pool(threads):
    def answer(model, sequence):
        length = 50 + sequence
        model.fork(0, sequence, length)
        # Long enough for the workers to fall asleep now and then.
        time.sleep(0.005 * (sequence % 3))
        outputs = [model.run([(token, sequence, length - 1, True) for token in range(sequence)])]
        model.keep(sequence, length, [length + sequence - 1])
        outputs.append(model.run(chain([9, 8], sequence, length + 1)))
        model.keep(sequence, 0, [])
        return np.vstack(outputs).tobytes()

    pool, sequences = _core.ThreadPool(threads), range(1, 41)
    alone, *shared = models = [layer(_core.ThreadPool(1)), layer(pool), layer(pool)]
    assert len({model.run(chain(range(100))).tobytes() for model in models}) == 1
    with ThreadPoolExecutor(6) as executor:
        answers = list(executor.map(answer, shared * 20, sequences))
    assert answers == [answer(alone, sequence) for sequence in sequences]


@pytest.mark.parametrize("weights_format", ["q8_0", "q5_0", "bf16"])
def test_threads_may_fill_neighbouring_rows(weights_format):
    packed = _core.Matrix(PATH, weights_format, *WEIGHTS.shape)
    with ThreadPoolExecutor(6) as executor:
        assert all(executor.map(lambda row: packed.fill(row, WEIGHTS[row, None].view(np.uint8), "f32"), range(256)))
    expected = dequantised_rows(PATH, matrix(PATH, weights_format, WEIGHTS), 256)
    np.testing.assert_array_equal(dequantised_rows(PATH, packed, 256), expected)
