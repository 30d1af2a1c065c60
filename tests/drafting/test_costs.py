"""The fitted cost curve, against made-up timings of known curves."""

import numpy as np
import pytest

from forecheck.drafting.costs import MAX_ROWS, CostCurve

ROWS = np.arange(1, MAX_ROWS + 1)
PREFILL = 128

# Seconds by rows, and the error allowed at any size. The last three have no candidate of their shape.
MACHINES = {
    "a line": (lambda rows: 0.004 + 0.001 * rows, 0.02),
    "a soft bend": (lambda rows: 0.03 * np.hypot(1, rows / 6), 0.06),
    "a GPU": (lambda rows: 0.01 * np.hypot(1, rows / 300), 0.02),
    # The sharpest candidate lies 15% above a corner.
    "a corner": (lambda rows: 0.02 * np.maximum(1, rows / 11), 0.15),
    "a corner and attention": (lambda rows: np.maximum(0.03, 0.004 * rows) + 0.0007 * rows, 0.1),
    # The first step is 38% high.
    "tiles of six rows": (lambda rows: 0.02 + 0.012 * np.ceil(rows / 6), 0.25),
}
SOFT_BEND, GPU = MACHINES["a soft bend"][0], MACHINES["a GPU"][0]
every_machine = pytest.mark.parametrize(("truth", "limit"), MACHINES.values(), ids=MACHINES)


@pytest.fixture(params=range(3))
def random(request):
    return np.random.default_rng(request.param)


def prefilled(truth):
    curve = CostCurve()
    curve.observe(PREFILL, truth(PREFILL))
    return curve


def follow(curve, truth, random, passes, most_rows=24):
    """Times passes of random sizes. Returns the estimates after each [passes, ROWS]."""
    estimates = []
    for rows in random.integers(1, most_rows + 1, passes).tolist():
        curve.observe(rows, truth(rows))
        estimates.append(curve.seconds()[1:])
    return np.array(estimates)


@every_machine
def test_a_curve_is_found_even_at_sizes_that_never_ran(truth, limit, random):
    np.testing.assert_allclose(follow(prefilled(truth), truth, random, 100)[-1], truth(ROWS), rtol=limit)


def test_the_prefill_and_one_small_pass_tell_a_cpu_from_a_gpu():
    for truth in (SOFT_BEND, GPU):
        curve = prefilled(truth)
        curve.observe(1, truth(1))
        np.testing.assert_allclose(curve.seconds(PREFILL)[1:], truth(np.arange(1, PREFILL + 1)), rtol=0.15)


@every_machine
@pytest.mark.parametrize(("noise", "interrupted"), [(0.1, 0), (0.05, 0.05)], ids=["noise", "interruptions"])
def test_through_a_disturbed_clock(truth, limit, random, noise, interrupted):
    def timed(rows):
        delay = random.uniform(3, 30) if random.random() < interrupted else 1
        return truth(rows) * random.lognormal(0, noise) * delay

    errors = np.abs(follow(prefilled(timed), timed, random, 300, MAX_ROWS)[100:] / truth(ROWS) - 1)
    assert errors.mean(0).max() < limit + 0.05


@pytest.mark.parametrize("rows", [1, 24])
def test_one_long_interruption_moves_little_and_is_forgotten(random, rows):
    curve = prefilled(SOFT_BEND)
    before = follow(curve, SOFT_BEND, random, 100)[-1]
    curve.observe(rows, 1000 * SOFT_BEND(rows))
    np.testing.assert_allclose(curve.seconds()[1:], before, rtol=0.2)
    np.testing.assert_allclose(follow(curve, SOFT_BEND, random, 10)[-1], before, rtol=0.03)


@every_machine
@pytest.mark.parametrize("slowdown", [3, 1 / 3], ids=["slower", "faster"])
def test_a_change_of_speed_is_followed(truth, limit, random, slowdown):
    curve = prefilled(truth)
    follow(curve, truth, random, 100)
    estimates = follow(curve, lambda rows: slowdown * truth(rows), random, 25)
    np.testing.assert_allclose(estimates[-1], slowdown * truth(ROWS), rtol=limit + 0.05)


def test_plain_passes_on_a_slowed_machine_reprice_every_size(random):
    curve = prefilled(SOFT_BEND)
    before = follow(curve, SOFT_BEND, random, 100)[-1]
    after = follow(curve, lambda rows: 2 * SOFT_BEND(rows), random, 20, most_rows=1)[-1]
    np.testing.assert_allclose(after, 2 * before, rtol=0.15)


def test_an_old_shape_is_given_up(random):
    curve = prefilled(GPU)
    follow(curve, GPU, random, 2000)
    np.testing.assert_allclose(follow(curve, SOFT_BEND, random, 400)[-1], SOFT_BEND(ROWS), rtol=0.1)


def test_whatever_the_timings_it_rises_and_never_more_slowly(random):
    """The planner takes guesses until the first that is not worth its row, which relies on this."""
    estimates = follow(CostCurve(), lambda rows: random.choice([0, random.lognormal(-4, 3)]), random, 200, PREFILL)
    steps = np.diff(estimates / estimates[:, :1])
    assert (steps >= 0).all()
    assert (np.diff(steps) > -1e-12).all()
