"""The planner with real cost tables, on a virtual clock that only the toy models advance."""

import math
import random
import time

import pytest

from forecheck.drafting import planner
from forecheck.sampling.rules import MatchRule
from support.scripts import Replay, ToyModel, fix_costs, reciting

LENGTH = 200
TEXT = random.Random(0).sample(range(10, 260), LENGTH + 9)  # No token repeats, so lookup has nothing to offer.
PROMPT = TEXT[:8]
# The time of a pass by its rows.
MACHINES = {
    "cheap rows": lambda rows: 1 + 0.03 * (rows - 1),
    "expensive rows": lambda rows: 1 + 0.3 * (rows - 1),
    "tiles of four": lambda rows: 0.4 + 0.6 * math.ceil(rows / 4),
    "a quick lone row": lambda rows: 1 if rows == 1 else 1.3 + 0.02 * rows,
    "experts": lambda rows: rows**0.55,
}
every_machine = pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)


def right_at_rate(rate):
    """A draft model's `predict` that is always confident, and right at this rate."""
    rng = random.Random(1)
    draft_tokens = [token if rng.random() < rate else 5 for token in TEXT]
    return lambda history: {draft_tokens[len(history) % len(TEXT)]: 0.9, 6: 0.1}


@pytest.fixture
def race(toy, monkeypatch):
    class Race:
        """An engine whose draft takes a tenth of the target's time. `slowdown` is a function of the time."""

        def __init__(self, machine, predict, slowdown=lambda now: 1):
            self.now, self.plain_time, self.target, self.draft = 0.0, 0.0, reciting(TEXT), ToyModel(predict)
            self._machine, self._slowdown = machine, slowdown
            for model, share in [(self.target, 1), (self.draft, 0.1)]:
                model.run = lambda rows, run=model.run, share=share: self._pass(len(rows), share) or run(rows)
            self.engine = toy(self.target, self.draft, shared_lookup=False)

        def _pass(self, rows, share):
            self.plain_time += (cost := share * self._machine(rows))
            self.now += cost * self._slowdown(self.now)

        def time(self, clients=1, **options):
            """Generates the text, and returns the time in plain passes of one row, whatever the machine's speed."""
            monkeypatch.setattr(time, "perf_counter", lambda: self.now)
            before, options = self.plain_time, {"temperature": 0, "max_tokens": LENGTH} | options
            results = self.engine.generate_batch([PROMPT] * clients, **options)
            assert all(result.token_ids == TEXT[8 : 8 + options["max_tokens"]] for result in results)
            return self.plain_time - before

        def speedup(self, clients=1, **options):
            return self.time(clients, **options | {"speculation": "off"}) / self.time(clients, **options)

    return Race


@every_machine
@pytest.mark.parametrize(("clients", "rounds"), [(1, 7), (4, 4)])
def test_a_useless_draft_costs_a_hundredth_overall_and_a_twentieth_of_any_answer(race, machine, clients, rounds):
    plain, useless = race(machine, right_at_rate(0)).time(clients, speculation="off"), race(machine, right_at_rate(0))
    times = [useless.time(clients) for _ in range(rounds)]
    assert plain / max(times) > 0.95
    assert plain * len(times) / sum(times) > 0.99


@every_machine
def test_the_ledger_bounds_the_loss_even_if_the_estimates_never_learn(race, machine, monkeypatch):
    monkeypatch.setattr("forecheck.drafting.acceptance.AcceptanceEstimator.learn", lambda self, parent, token: None)
    plain, deluded = race(machine, right_at_rate(0)).time(speculation="off"), race(machine, right_at_rate(0))
    times = [deluded.time() for _ in range(8)]
    assert plain / max(times) > 0.95
    assert plain * len(times) / sum(times) > 0.99


@every_machine
def test_auto_keeps_up_with_the_best_fixed_chain(race, machine):
    best = min(race(machine, right_at_rate(0.8)).time(speculation=length) for length in (2, 3, 5, 7))
    warm = race(machine, right_at_rate(0.8))
    warm.time()
    assert best / warm.time() > 0.95


def test_a_tile_is_filled_and_seldom_exceeded(race):
    tiled = race(MACHINES["tiles of four"], right_at_rate(0.75))
    tiled.time()
    tiled.target.passes.clear()
    tiled.time()
    assert tiled.target.passes.count(4) > 0.7 * len(tiled.target.passes)


@pytest.mark.parametrize(
    "slowdown",
    [lambda now: 1.5 + math.sin(now / 20), lambda now: 3 if now // 60 % 2 else 1, lambda now: 1 + now / 100],
    ids=["waves", "jumps", "ever slower"],
)
@pytest.mark.parametrize(("rate", "least"), [(0, 0.98), (0.85, 1.2)])
def test_a_drifting_speed_neither_hides_a_loss_nor_ends_a_gain(race, slowdown, rate, least):
    drifting = race(MACHINES["expensive rows"], right_at_rate(rate), slowdown)
    assert 3 * drifting.time(speculation="off") / sum(drifting.time() for _ in range(3)) > least


def test_time_outside_the_models_is_priced(race, monkeypatch):
    """The draft's passes are cheap, but sampling from them takes two passes of the target."""
    slow = race(MACHINES["cheap rows"], right_at_rate(0.6))

    def propose(self, scores, position, real=MatchRule.propose):
        slow._pass(1, 2)
        return real(self, scores, position)

    monkeypatch.setattr(MatchRule, "propose", propose)
    assert slow.speedup() > 0.95


def test_a_draft_with_a_bad_record_is_used_again_once_it_is_right(race):
    changing = race(MACHINES["expensive rows"], right_at_rate(0))
    for _ in range(4):
        changing.time()
    changing.draft.predict = right_at_rate(0.95)
    assert changing.speedup() > 1.3


def test_one_slow_call_of_a_drafter_does_not_end_the_speculation(race):
    quick = race(MACHINES["cheap rows"], right_at_rate(0))
    delays = iter([500])

    class Loading(Replay):
        def propose(self, tokens, limit):
            quick.now += next(delays, 0)
            return super().propose(tokens, limit)

    assert quick.speedup(drafter=Loading(TEXT)) > 5


def test_what_one_salt_teaches_does_not_reach_another(toy):
    def passes(earlier_rate, salt):
        target, draft = reciting(TEXT), ToyModel(right_at_rate(earlier_rate))
        engine = fix_costs(toy(target, draft, shared_lookup=False), row=0.2, draft=0.1)
        engine.generate(PROMPT, temperature=0, max_tokens=100, cache_salt="first")
        draft.predict, before = right_at_rate(0.7), len(target.passes)
        engine.generate(PROMPT[::-1], temperature=0, max_tokens=100, cache_salt=salt)
        return target.passes[before:]

    assert passes(0, "second") == passes(1, "second")
    assert passes(0, "first") != passes(1, "first")


def test_the_salts_that_are_remembered_are_bounded():
    stats = planner.ClientStatsBySalt()
    first = stats.for_salt("first")
    assert stats.for_salt("first") is first
    for salt in range(256):
        stats.for_salt(str(salt))
    assert stats.for_salt("first") is not first
