"""The cost tables, against made-up timings."""

import numpy as np
import pytest

from forecheck.backends.cache_spec import CacheSpec
from forecheck.backends.costs import CostModel, CostTable, Slowdown
from forecheck.models.layers import LayerGroup

ROWS = range(1, 17)
MACHINES = {
    "a line": lambda rows: 0.004 + 0.001 * rows,
    "a GPU": lambda rows: 0.01 * np.hypot(1, rows / 300),
    "a corner": lambda rows: 0.02 * max(1, rows / 11),
    "tiles of six rows": lambda rows: 0.02 + 0.012 * np.ceil(rows / 6),
    "experts": lambda rows: 0.01 * rows**0.55,
}
TILES = MACHINES["tiles of six rows"]
every_machine = pytest.mark.parametrize("true_seconds", MACHINES.values(), ids=MACHINES)


@pytest.fixture(params=range(3))
def random(request):
    return np.random.default_rng(request.param)


def record_steps(table, true_seconds, random, steps, max_rows=16):
    """Records steps of random sizes, and returns the table's estimates for ROWS."""
    for rows in random.integers(1, max_rows + 1, steps).tolist():
        table.record(rows, true_seconds(rows))
    return estimates(table)


def estimates(table):
    return np.array([table.seconds(rows) for rows in ROWS])


def expected(true_seconds):
    return np.array([true_seconds(rows) for rows in ROWS])


@every_machine
def test_any_shape_is_learnt(true_seconds, random):
    np.testing.assert_allclose(
        record_steps(CostTable(Slowdown()), true_seconds, random, 200), expected(true_seconds), rtol=0.02
    )


@every_machine
def test_any_shape_is_learnt_through_noise_and_interruptions(true_seconds, random):
    def timed(rows):
        return true_seconds(rows) * random.lognormal(0, 0.05) * (random.uniform(3, 30) if random.random() < 0.05 else 1)

    table = CostTable(Slowdown())
    record_steps(table, timed, random, 200)
    errors = [np.abs(record_steps(table, timed, random, 5) / expected(true_seconds) - 1) for _ in range(40)]
    assert np.mean(errors) < 0.06


@pytest.mark.parametrize("rows", [1, 7, 24])
def test_one_long_interruption_moves_little(random, rows):
    before = record_steps(table := CostTable(Slowdown()), TILES, random, 200)
    table.record(rows, 1000 * TILES(rows))
    np.testing.assert_allclose(estimates(table), before, rtol=0.15)


@pytest.mark.parametrize("max_rows", [1, 16])
@pytest.mark.parametrize("slowdown", [2, 1 / 2], ids=["slower", "faster"])
def test_steps_of_any_size_reprice_all_when_the_speed_changes(random, slowdown, max_rows):
    record_steps(table := CostTable(Slowdown()), TILES, random, 200)
    after = record_steps(table, lambda rows: slowdown * TILES(rows), random, 20, max_rows)
    np.testing.assert_allclose(after, slowdown * expected(TILES), rtol=0.05)


def test_a_table_that_lies_idle_follows_the_speed_that_another_finds(random):
    idle, busy = CostTable(shared := Slowdown()), CostTable(shared)
    record_steps(idle, TILES, random, 200)
    record_steps(busy, lambda rows: 1.0, random, 10, max_rows=1)
    record_steps(busy, lambda rows: 2.0, random, 30, max_rows=1)
    np.testing.assert_allclose(estimates(idle), 2 * expected(TILES), rtol=0.05)


def test_a_size_that_was_unlucky_twice_gets_another_try():
    table = CostTable(Slowdown())
    for rows, seconds in [(128, 2.0), (1, 1.0), (1, 1.0), (2, 9.0), (2, 9.0)]:
        table.record(rows, seconds)
    assert table.seconds(2) > 4
    for _ in range(520):
        table.record(1, 1.0)
    assert table.seconds(2) < 1.01


def test_a_prefill_and_two_plain_steps_tell_a_cpu_from_a_gpu():
    for true_seconds in (MACHINES["a line"], MACHINES["a GPU"]):
        table = CostTable(Slowdown())
        for rows in (128, 1, 1):
            table.record(rows, true_seconds(rows))
        np.testing.assert_allclose(estimates(table), expected(true_seconds), rtol=0.1)


def test_whatever_the_timings_every_size_takes_time(random):
    table = CostTable(Slowdown())
    for _ in range(50):
        found = record_steps(table, lambda rows: random.choice([0, random.lognormal(-4, 3)]), random, 4, 128)
        assert (found > 0).all()


@pytest.mark.parametrize(("window", "tables"), [(None, 3), (512, 1)])
def test_contexts_share_a_table_while_their_caches_are_alike_in_size(window, tables):
    # The cache of 10,000 tokens is as large as the weights.
    costs = CostModel(CacheSpec([LayerGroup(100_000, window)]), 1e9, Slowdown())
    assert len({costs.table(contexts) for contexts in ([10], [900], [10] * 4, [6000], [3000] * 2, [30_000])}) == tables
