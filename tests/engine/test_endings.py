"""Where an answer ends, and what its stream shows, wherever that falls within a pass."""

import pytest

from forecheck import ContextLengthError, Engine
from support.models import END, OTHER_END
from support.scripts import Replay, ids_of, outcome, reciting

PROMPT = ids_of("Go:")


def at_every_draft_length(toy, answer, **options):
    """The result of plain decoding, once it is checked that no draft length alters it or its chunks."""
    text = PROMPT + answer
    engine, options = toy(reciting(text)), {"temperature": 0, "logprobs": 2, "max_tokens": len(answer)} | options
    plain = engine.generate(PROMPT, speculation="off", **options)
    pieces = [chunk.text for chunk in engine.stream(PROMPT, speculation="off", **options)]
    assert "".join(pieces) == plain.text
    for length in range(1, 10):
        drafted = options | {"speculation": length, "drafter": Replay(text)}
        result = engine.generate(PROMPT, **drafted)
        assert outcome(result) == outcome(plain)
        assert result.stats.accepted + result.stats.target_passes in (len(plain.token_ids) - 1, len(plain.token_ids))
        assert [chunk.text for chunk in engine.stream(PROMPT, **drafted)] == pieces
    return plain


@pytest.mark.parametrize("end", [END, OTHER_END])
@pytest.mark.parametrize("offset", range(6))
def test_any_end_token_ends_the_answer(toy, end, offset):
    before = ids_of("abcdef"[:offset])
    result = at_every_draft_length(toy, [*before, end, *ids_of("never seen")])
    assert (result.text, result.token_ids, result.finish_reason) == ("abcdef"[:offset], [*before, end], "stop")


def test_lookup_copies_an_end_token_from_an_earlier_turn(toy):
    turn = [*ids_of("the same answer"), OTHER_END, *ids_of("next question")]
    *before, last = toy(reciting(turn)).stream(turn, temperature=0, speculation=30)
    assert "".join(chunk.text for chunk in before) == "the same answer"
    assert (last.token_id, last.origin, last.finish_reason) == (OTHER_END, "lookup", "stop")


@pytest.mark.parametrize(
    ("written", "stop", "text", "length"),
    [
        ("a\n<|turn|>b", "\n<|turn|>", "a", 3),
        ("a<|turn|>us", "<|turn|>u", "a", 3),
        ("a\n<|end|>", "\n<|end|>", "a", 3),
        ("a<|turn|>\n<|turn|>b", "\n<|turn|>", "a", 4),
        ("a<|turn|>b\nc", "\n<|turn|>", "ab\nc", None),
        ("a<|turn|>", "<|turn|>u", "a", None),
    ],
)
def test_a_stop_string_of_a_special_token_and_text(toy, written, stop, text, length):
    result = at_every_draft_length(toy, ids_of(written), stop=stop)
    assert (result.text, result.stop_reason) == (text, length and stop)
    assert len(result.token_ids) == (length or len(ids_of(written)))


def test_ignore_eos_goes_on(toy):
    result = at_every_draft_length(toy, [*ids_of("ab"), END, *ids_of("cd")], ignore_eos=True)
    assert (result.text, result.finish_reason, len(result.token_ids)) == ("abcd", "length", 5)


@pytest.mark.parametrize("offset", range(12))
def test_a_stop_string_at_each_offset(toy, offset):
    before = "STO.ST.SSTO."[:offset]
    result = at_every_draft_length(toy, ids_of(before + "STOP and more"), stop="STOP")
    assert (result.text, result.token_ids, result.finish_reason) == (before, ids_of(before + "STOP"), "stop")


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [("ell", "say h", 5), ("lo w", "say hel", 6), (["world", "o"], "say hell", 5), (["lo", "hel"], "say ", 5)],
)
def test_a_stop_string_inside_a_token(toy, stop, text, tokens):
    result = at_every_draft_length(toy, ids_of("say hello world, twice"), stop=stop)
    assert (result.text, len(result.token_ids)) == (text, tokens)


@pytest.mark.parametrize("ending", [[], [END]])
def test_an_unfinished_stop_string_is_released_at_the_end(toy, ending):
    assert at_every_draft_length(toy, ids_of("abc ST") + ending, stop="STOP").text == "abc ST"


@pytest.mark.parametrize("limit", range(1, 11))
def test_max_tokens_is_exact(toy, limit):
    result = at_every_draft_length(toy, ids_of("0123456789abcdefghij"), max_tokens=limit)
    assert (result.text, result.finish_reason) == ("0123456789"[:limit], "length")


@pytest.mark.parametrize(("limit", "text", "reason"), [(4, "0123", "length"), (5, "0123", "stop"), (6, "0123", "stop")])
def test_the_earlier_of_a_stop_and_the_limit_wins(toy, limit, text, reason):
    result = at_every_draft_length(toy, ids_of("0123456789"), max_tokens=limit, stop="4")
    assert (result.text, result.finish_reason) == (text, reason)


def test_characters_split_over_tokens_arrive_whole(toy):
    text = "a🙂👩‍👩‍👧 한국어 é"
    assert at_every_draft_length(toy, ids_of(text)).text == text
    assert at_every_draft_length(toy, ids_of(text), stop="국").text == text[: text.index("국")]
    for limit in range(1, 12):
        assert text.startswith(at_every_draft_length(toy, ids_of(text), max_tokens=limit).text)


@pytest.mark.parametrize("room", range(1, 10))
def test_an_answer_fills_the_context(tiny, sibling, room):
    engine, prompt = Engine(tiny, sibling, context=64), list(range(10, 74 - room))
    plain, drafted = (engine.generate(prompt, seed=1, ignore_eos=True, speculation=length) for length in ("off", 16))
    assert outcome(drafted) == outcome(plain)
    assert (len(plain.token_ids), plain.finish_reason) == (room, "length")


@pytest.mark.parametrize("length", [512, 700])
def test_a_prompt_too_long_is_refused_with_both_counts(engine, length):
    with pytest.raises(ContextLengthError, match=f"{length} tokens.* 512"):
        engine.stream([5] * length)


def test_a_stop_string_may_spell_a_special_token(toy):
    result = at_every_draft_length(toy, ids_of("ab<|turn|>cd"), stop="<|turn|>", ignore_eos=True)
    assert (result.text, result.finish_reason) == ("ab", "stop")
