"""The proposers that run no model: lookup, predictions and users' drafters."""

import runpy
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forecheck.drafting.proposers.lookup import LookupProposer
from support.models import END, VOCAB_SIZE
from support.scripts import Replay, fix_costs, ids_of, outcome, reciting

CODE = "".join(
    f"def get_{name}(self):\n    return self._{name}\n\n" for name in ["size", "name", "kind", "owner", "age"]
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=40), st.integers(1, 4))
def test_lookup_continues_the_longest_repeated_suffix(tokens, stride):
    lookup = LookupProposer()
    for length in range(1, len(tokens) + 1, stride):
        text = bytes(tokens[:length])
        draft_tokens, match = lookup.continuation(text, 5)
        assert match == max(n for n in range(length) if text[length - n :] in text[:-1])
        drafted = bytes(draft_tokens)
        assert len(drafted) == (5 if match else 0)
        assert not match or text[-match:] + drafted in (text + drafted)[:-1]


class CountingList(list):
    """A list that counts the tokens that are read from it."""

    reads = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.reads += len(found) if isinstance(index, slice) else 1
        return found


def test_lookup_reads_each_token_once():
    lookup, tokens = LookupProposer(), CountingList()
    for token in ids_of(CODE * 30):
        tokens.append(token)
        list(lookup.continuation(tokens, 3)[0])
    assert tokens.reads <= 4 * len(tokens)


def test_lookup_sees_only_its_own_request(toy):
    engine = toy(reciting(ids_of("?abcdefgh")))
    for prompt in ("?abcdefgh", "?"):
        stats = engine.generate(prompt, temperature=0, max_tokens=8, speculation=4).stats
        assert bool(stats.drafted) == (prompt != "?")


@pytest.mark.parametrize("speculation", [12, "auto"])
@pytest.mark.parametrize("source", ["lookup", "prediction", "drafter", "model"])
def test_drafts_stop_at_an_end_token_unless_ends_are_ignored(toy, source, speculation):
    turn = [*ids_of("abcdefghijkl"), END]
    engine = fix_costs(toy(reciting(turn), reciting(turn) if source == "model" else None), row=0)
    options = {"temperature": 0, "max_tokens": 20, "speculation": speculation}
    options |= {"prediction": {"prediction": "kl<|end|>abcdefgh"}, "drafter": {"drafter": Replay(turn * 4)}}.get(
        source, {}
    )
    prompt = (turn * 2)[: 23 if source == "lookup" else 10]
    deepest = [
        max(map(len, engine.generate(prompt, ignore_eos=ignored, **options).stats.drafted_by.values()))
        for ignored in (False, True)
    ]
    assert deepest[0] == 2 < deepest[1]


def stream_with_prediction(toy, answer, prediction, speculation):
    text = ids_of(answer)
    engine = fix_costs(toy(reciting([0, *text])))
    chunks = list(
        engine.stream([0], temperature=0, max_tokens=len(text), prediction=prediction, speculation=speculation)
    )
    assert "".join(chunk.text for chunk in chunks) == answer
    return chunks


@pytest.mark.parametrize("speculation", [16, "auto"])
@pytest.mark.parametrize(
    ("answer", "extra_passes"),
    [
        (CODE, 0),
        ("```py\n" + CODE, 7),
        (CODE.replace("    return self._kind", "    # 1234\n    return self._kind"), 13),
        (CODE.replace("def get_name(self):\n    return self._name\n\n", ""), 2),
        (CODE.replace("kind", "TYPE"), 13),
        (CODE[100:], 4),
    ],
    ids=["same", "preamble", "insertion", "deletion", "replacement", "starts late"],
)
def test_a_prediction_finds_its_place_again(toy, answer, extra_passes, speculation):
    """An edit may cost a pass for each new token, and a few more. Losing the place would cost dozens."""
    chunks = stream_with_prediction(toy, answer, CODE, speculation)
    assert chunks[-1].stats.target_passes <= len(ids_of(CODE)) // 17 + 1 + extra_passes
    assert sum(chunk.origin == "prediction" for chunk in chunks) > 0.75 * len(chunks)


@pytest.mark.parametrize("speculation", [4, "auto"])
def test_a_prediction_gets_the_credit_whoever_else_proposed_the_token(toy, speculation):
    text = ids_of("abcdefgh" * 5)
    engine = fix_costs(toy(reciting(text), reciting(text)))
    chunks = engine.stream(text[:16], temperature=0, max_tokens=24, prediction="abcdefgh" * 3, speculation=speculation)
    assert {chunk.origin for chunk in chunks} == {"target", "prediction"}


def test_a_useless_prediction_changes_nothing(toy):
    assert stream_with_prediction(toy, "0123456789", "hello", "auto")[-1].stats.accepted == 0


@pytest.mark.parametrize("speculation", [4, "auto"])
@pytest.mark.parametrize(
    "proposal", [[], [float("nan")], [-1], [VOCAB_SIZE], ["a"], [True], iter(int, 1)], ids=range(7)
)
def test_nonsense_from_a_drafter_is_harmless(engine, speculation, proposal):
    class Drafter:
        def propose(self, tokens, limit):
            return proposal

    options = {"seed": 0, "max_tokens": 12, "ignore_eos": True}
    result = engine.generate("hello", drafter=Drafter(), speculation=speculation, **options)
    assert outcome(result) == outcome(engine.generate("hello", speculation="off", **options))


def test_a_drafter_that_raises_is_dropped_with_a_warning(engine):
    class Drafter:
        def propose(self, tokens, limit):
            raise KeyError("lost")

    with pytest.warns(UserWarning, match="KeyError") as warnings:
        result = engine.generate("hello", drafter=Drafter(), max_tokens=12, ignore_eos=True)
    assert (len(result.token_ids), len(warnings)) == (12, 1)


def test_the_example_drafter(real_engine, capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples" / "own_drafter.py")["demonstrate"](real_engine)
    first_line, *_, last_line = capsys.readouterr().out.splitlines()
    assert "Thursday" in first_line
    assert int(last_line.split()[0]) > 0
