"""Lookup in the answers to earlier requests."""

import random
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forecheck import OptionError
from forecheck.drafting import answer_index
from forecheck.drafting.answer_index import AnswerIndex
from support.scripts import ToyModel, fix_costs, ids_of, toy_engine

# No pair of tokens repeats, so a request's own text is of no use.
SECRET = random.Random(0).sample(range(10, 200), 60)
GREEDY = {"temperature": 0, "max_tokens": len(SECRET)}
FIRST, SECOND = [201], [202]


def toy_target(texts):
    """A target that writes `texts[prompt token]`. The lossy rule would accept any other token from it too."""
    return ToyModel(
        lambda history: dict.fromkeys(range(10, 200), 0.5) | {texts[history[0]][min(len(history), 60) - 1]: 1}
    )


@pytest.fixture
def echoing_engine(toy):
    return lambda **arguments: fix_costs(toy(toy_target({201: SECRET, 202: SECRET}), **arguments))


def test_a_later_request_is_drafted_from_an_earlier_answer(echoing_engine):
    engine = echoing_engine()
    assert engine.generate(FIRST, **GREEDY).stats.accepted == 0
    chunks = list(engine.stream(SECOND, **GREEDY))
    assert [chunk.token_id for chunk in chunks] == SECRET
    assert sum(chunk.origin == "lookup" for chunk in chunks) == chunks[-1].stats.accepted > 45


@pytest.mark.parametrize("options", [{"speculation": 4}, {"accept": "threshold", "threshold": 0.1}])
def test_shared_lookup_runs_only_under_auto_and_an_exact_rule(echoing_engine, options):
    engine = echoing_engine()
    engine.generate(FIRST, **GREEDY)
    assert engine.generate(SECOND, **GREEDY, **options).stats.drafted == 0


def test_shared_lookup_can_be_switched_off_and_emptied(echoing_engine):
    off, cleared = echoing_engine(shared_lookup=False), echoing_engine()
    for engine in (off, cleared):
        engine.generate(FIRST, **GREEDY)
    cleared.clear_cache()
    assert [engine.generate(SECOND, **GREEDY).stats.drafted for engine in (off, cleared)] == [0, 0]
    with pytest.raises(OptionError, match="shared_lookup"):
        echoing_engine(shared_lookup="no")


def test_a_prompt_is_not_indexed(echoing_engine):
    engine = echoing_engine()
    engine.generate(FIRST + SECRET, max_tokens=1)
    assert engine.generate(SECOND, **GREEDY).stats.drafted == 0


@pytest.mark.parametrize("has_draft", [False, True])
def test_discarded_tokens_do_not_show_another_clients_text(toy, has_draft):
    draft = ToyModel(lambda history: {205: 0.4, 206: 0.3, history[-1] + 1: 0.3}) if has_draft else None
    engine = fix_costs(toy(toy_target({201: SECRET, 202: SECRET[:30] + ids_of("abc" * 10)}), draft), row=0)
    engine.generate(FIRST, **GREEDY)
    chunks = list(engine.stream(SECOND, **GREEDY))
    assert chunks[-1].stats.drafted > chunks[-1].stats.accepted + 10
    assert chunks[30].discarded == ()


def test_a_prediction_or_translated_draft_that_agrees_with_another_clients_text_does_not_show_it(tiny, foreign):
    def discarded(secret):
        texts = {201: ids_of("qwertyuiop" + secret * 60), 202: ids_of("qwertyuiop" + "Z" * 60)}
        draft = ToyModel(lambda history: dict.fromkeys(ids_of("h") + ids_of("e") + ids_of("o") + ids_of("r"), 0.25))
        engine = fix_costs(toy_engine((tiny, foreign), toy_target(texts), draft))
        engine.generate(FIRST, **GREEDY)
        return [chunk.discarded for chunk in engine.stream(SECOND, prediction="qwertyuiopKLMNOP", **GREEDY)][:11]

    assert discarded("KLMNOP") == discarded("KLWXYZ") == discarded("hW") == discarded("oW")


def indexed(answers):
    index = AnswerIndex()
    for answer in answers:
        index.add(answer)
    for _ in range(sum(map(len, answers)) + len(answers)):  # Each call indexes at least one token.
        index.index_some()
    return index


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("abc", max_size=14), max_size=3), st.text("abc", min_size=1, max_size=8))
def test_the_index_finds_what_a_string_search_does(answers, text):
    index = indexed([list(answer.encode()) for answer in answers])
    positions, match = index.find(list(text.encode()), 0)
    lengths = [length for length in range(3, len(text) + 1) if any(text[-length:] in answer for answer in answers)]
    assert match == max(lengths, default=0)
    if match:
        drafted = bytes(index.continuation(positions, 5)).decode()
        assert any(text[-match:] + drafted in answer for answer in answers)


def test_the_commonest_continuation_wins():
    index = indexed([[1, 2, 3, 7, 8], [1, 2, 3, 7, 8], [1, 2, 3, 9, 9]])
    assert list(index.continuation(index.find([1, 2, 3], 0)[0], 5)) == [7, 8]


def test_the_oldest_answers_make_room(monkeypatch):
    monkeypatch.setattr(answer_index, "CAPACITY", 1024)
    answers = [list(range(start, start + 100)) for start in range(0, 20_000, 100)]
    index = indexed(answers[:20])
    tracemalloc.start()
    for answer in answers[20:]:
        index.add(answer)
        index.index_some()
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert grown < 20_000
    assert [index.find(answer[:9], 0)[1] for answer in answers] == [0] * 190 + [9] * 10


def test_a_long_answer_is_indexed_bit_by_bit():
    index = AnswerIndex()
    index.add(range(100_000))
    index.index_some()
    assert [index.find(list(range(start, start + 5)), 0)[1] for start in (10, 1000)] == [5, 0]
