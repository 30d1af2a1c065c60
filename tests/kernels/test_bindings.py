"""No call from Python may crash the process."""

import contextlib
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from forecheck import _core
from support.operations import PATHS, chain, matrix, program

PATH = PATHS[0]
INPUTS = np.random.default_rng(0).normal(size=(10, 64))


def attention_program(threads=2):
    return program(PATH, INPUTS, lambda graph, x: graph.attend(x, x, x, 16, 1.0), threads)


@pytest.mark.parametrize(
    "row", [(10, 0, 2, True), (-1, 0, 2, True), (1, 0, 4, True), (1, 0, -2, True), (1, 7, 0, True), (2**40, 0, 2, True)]
)
def test_a_bad_row_is_refused_and_changes_nothing(row):
    model = attention_program()
    model.run(chain([1, 2, 3]))
    with pytest.raises((ValueError, TypeError)):
        model.run([(4, 0, 2, True), row])
    assert model.run(chain([5], start=3)).tobytes() == attention_program().run(chain([1, 2, 3, 5]))[3].tobytes()


@pytest.mark.parametrize(("length", "branch"), [(4, []), (-1, []), (1, [2]), (1, [9]), (2, [1]), (1, [1, 1])])
def test_a_bad_keep_is_refused(length, branch):
    model = attention_program()
    model.run(chain([1, 2, 3]))
    with pytest.raises(ValueError, match=r"keep|kept"):
        model.keep(0, length, branch)


@pytest.mark.parametrize(("source", "length"), [(5, 1), (0, -1), (0, 4), (0, 2**31 - 1)])
def test_a_bad_fork_is_refused(source, length):
    model = attention_program()
    model.run([*chain([1, 2, 3]), (4, 0, 0, True)])
    with pytest.raises(ValueError, match="sequence"):
        model.fork(source, 1, length)


@pytest.mark.parametrize(
    ("first_row", "rows", "source"),
    [
        (0, np.zeros((5, 32), np.uint8), "f32"),
        (3, np.zeros((2, 32), np.uint8), "f32"),
        (-1, np.zeros((1, 32), np.uint8), "f32"),
        (0, np.zeros((1, 32), np.uint8), "f16"),
        (0, np.zeros((1, 16), np.uint8), "q8_0"),
        (0, np.zeros((1, 8), np.uint8), "q8_0"),
        (0, np.zeros((1, 4), np.uint8), "q4_k"),
        (0, np.zeros((2, 64), np.uint8)[:, ::2], "f32"),
        (0, np.zeros((1, 32), np.float32), "f32"),
        (0, None, "f32"),
    ],
)
def test_a_bad_fill_is_refused(first_row, rows, source):
    with pytest.raises((ValueError, TypeError)):
        _core.Matrix(PATH, "q8_0", 4, 8).fill(first_row, rows, source)


@pytest.mark.parametrize(
    "build",
    [
        lambda: _core.Matrix(PATH, "q8_0", 0, 8),
        lambda: _core.Matrix(PATH, "q8_0", 2**31 - 1, 8),
        lambda: _core.Matrix(PATH, "f32", 2**24, 2**24),
        lambda: _core.Matrix(PATH, "q3", 8, 8),
        lambda: _core.Graph("sse9"),
        lambda: _core.Graph(PATH).embed(None),
        lambda: _core.ThreadPool(0),
        lambda: _core.Program(_core.Graph(PATH), 0, _core.ThreadPool(1)),
    ],
)
def test_a_bad_object_is_refused(build):
    with pytest.raises((ValueError, TypeError, MemoryError)):
        build()


def test_a_matmuls_prepared_inputs_get_no_value_number():
    graph = _core.Graph(PATH)
    x = graph.embed(matrix(PATH, "f32", INPUTS))
    assert graph.linear(x, matrix(PATH, "q8_0", INPUTS)) == x + 1


@pytest.mark.parametrize("path", PATHS)
def test_random_graphs_run_or_are_refused(path):
    rng, ran = random.Random(0), 0
    matrices = [matrix(path, kind, np.ones((n, m))) for kind in ("q4_0", "f16") for n in (2, 33) for m in (2, 33, 64)]
    for _ in range(200):
        graph = _core.Graph(path)
        last = graph.embed(matrix(path, "f32", INPUTS))
        for _ in range(60):
            a, b, c = (rng.randint(last - 3, last + 1) for _ in range(3))
            size = rng.choice([-1, 0, 1, 2, 31, 33, 64, 2**31 - 1])
            method, *arguments = rng.choice(
                [
                    (graph.linear, a, rng.choice(matrices)),
                    (graph.columns, a, rng.choice([-1, 0, 1, 31]), size),
                    (graph.add, a, b),
                    (graph.silu_gate, a, b),
                    (graph.gelu_gate, a, b),
                    (graph.attend_shared, a, b, 1.0, rng.choice(["history", "after_first", "block", "context", ""])),
                    (graph.store, a, b, size, rng.choice([None, 0, 1, 5]), rng.choice([None, c])),
                    (graph.remember, a, rng.choice([None, b])),
                    (graph.recall, a),
                    (graph.concat, a, b),
                    (graph.linear_listed, a, rng.choice(matrices)),
                    (graph.scatter, a, [rng.choice([-1, 0, 32])] * (size % 100), size, rng.choice([None, b])),
                    (graph.delta_rule, a, a, b, c, c, size, rng.random() < 0.5),
                    (graph.gelu, a),
                    (graph.centre, a),
                    (graph.affine, a, [1.0] * (size % 100), [0.0] * rng.choice([2, 64])),
                    (graph.embed_positions, rng.choice(matrices)),
                    (graph.rms_norm, a, [1.0] * (size % 100), 0.0),
                    (graph.angles, [1.0] * (size % 100), 1.0),
                    (graph.rotate, a, b, size),
                    (graph.multiply, a, b),
                    (graph.head_columns, a, size, rng.choice([-1, 0, 1]), rng.choice([0, 1, 2, 32])),
                    (graph.decay, a, [-1.0] * (size % 100)),
                    (graph.convolve, a, [1.0] * (size % 100 * rng.randint(1, 3))),
                    (graph.route, a, rng.choice([0, 1, 2, 65]), True, [1.0] * (size % 100)),
                    (graph.route_by_keys, a, b, rng.choice([0, 1, 2, 65]), rng.choice([None, 0.0]), 1.0),
                    (graph.mask_groups, a, size, rng.choice([0, 1, 2])),
                    (graph.head_linear, a, size, rng.choice(matrices)),
                    (graph.attend_latent, a, b, 1.0),
                    (graph.selective_scan, a, a, b, c, c, size),
                    (graph.concat, a, b, size),
                    (graph.position_scale, 0.1, size),
                    (graph.expert_linear, a, b, rng.choice(matrices), [0.0] * rng.choice([0, 0, 64])),
                    (graph.combine, a, b, size),
                    (graph.attend, a, b, c, size, 1.0, rng.choice([None, -1, 0, 1, 5, 2**31 - 1])),
                    (graph.wanted_rows, a),
                ]
            )
            with contextlib.suppress(ValueError):
                last = method(*arguments)
        with contextlib.suppress(ValueError):
            last = graph.wanted_rows(last)
        with contextlib.suppress(ValueError):
            model = _core.Program(graph, last, _core.ThreadPool(2))
            rows = [(i % 10, 0, rng.randrange(i) if i else None, i % 3 == 0) for i in range(70)]
            ran += len(model.run(rows)) == 24 and len(model.run([])) == 0
    assert ran > 150


def test_threads_may_share_a_program():
    model, expected = attention_program(4), attention_program(1).run(chain(range(10))).tobytes()
    with ThreadPoolExecutor(4) as executor:
        outputs = executor.map(lambda sequence: model.run(chain(range(10), sequence)).tobytes(), range(300))
    assert set(outputs) == {expected}


@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
def test_idle_workers_sleep():
    before = {thread.id for thread in psutil.Process().threads()}
    model = attention_program(3)
    model.run(chain(range(10)))
    workers = [psutil.Process(thread.id) for thread in psutil.Process().threads() if thread.id not in before]
    deadline = time.monotonic() + 20
    while any(worker.status() != psutil.STATUS_SLEEPING for worker in workers) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert [worker.status() for worker in workers] == [psutil.STATUS_SLEEPING] * 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_works_without_the_workers():
    model = attention_program(3)
    expected = model.run(chain(range(10))).tobytes()
    if (child := os.fork()) == 0:
        signal.alarm(20)
        same = model.run(chain(range(10), sequence=1)).tobytes() == expected
        del model
        os._exit(0 if same else 1)
    assert os.waitpid(child, 0)[1] == 0
