"""On PyTorch, `verify` allows for rounding and for nothing more."""

import itertools

import pytest

from forecheck.bench.near_ties import tie_margin
from forecheck.bench.verify import verify
from support import internals
from support.scripts import ToyModel, ids_of

A, B = ids_of("ab")


def equalities(engine):
    return list(itertools.islice(verify(engine, [ids_of("hello world")], 12, 100, 0, None), 2))


def test_the_engine_passes(torch_engine):
    checks = list(verify(torch_engine, [ids_of("hello world")], 12, 100, 0, None))
    assert [check.passed for check in checks] == [True] * 5
    assert "up to rounding" in checks[0].detail


@pytest.mark.parametrize(
    ("lead", "error", "passes", "finding"),
    [
        (0.0004, 0.001, True, "parted at a near-tie (within 0.0005)"),
        (0.1, 0.2, False, "no near-tie"),
        (1, 0.2, False, "'a'"),
    ],
)
def test_an_error_in_the_rows_of_guesses(torch_engine, monkeypatch, lead, error, passes, finding):
    """The model puts a `lead` above b, and its guessed rows add `error` to b."""
    toy = ToyModel(lambda history: {A: 1.0, B: 1.0})

    def run(rows):
        logits = toy.run(rows)
        logits[:, A] += lead
        logits[1:, B] += error
        return logits

    for name, method in {"run": run, "keep": toy.keep, "fork": toy.fork}.items():
        monkeypatch.setattr(internals.target(torch_engine).backend, name, method)
    greedy, _ = equalities(torch_engine)
    assert greedy.passed == passes
    assert finding in greedy.detail


@pytest.mark.parametrize(("actual", "margin"), [("b", 0.0005), ("c", None), ("d", None)])
@pytest.mark.parametrize("start", ["x", "a"])
def test_a_near_tie_in_the_middle_of_a_schema(torch_engine, monkeypatch, start, actual, margin):
    """The schema forbids c, which the model likes best, and d is far behind. After a, the same tie comes twice."""
    weights = dict(zip(ids_of('"xabcd'), [1, 1, 1.0004, 1, 2, 0.5], strict=True))
    values = [first + second for first in ("x" if start == "x" else "abd") for second in "abd"]
    toy, options = ToyModel(lambda history: weights), {"temperature": 0, "json_schema": {"enum": values}}
    for name in ("run", "keep", "fork"):
        monkeypatch.setattr(internals.target(torch_engine).backend, name, getattr(toy, name))
    assert tie_margin(torch_engine, ids_of("hello"), ids_of('"' + start), A, *ids_of(actual), options) == margin
