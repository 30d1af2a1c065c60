"""Streamed text equals the text that is decoded at once, and ends at a stop string."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forecheck.text.detokenizer import Detokenizer
from forecheck.text.stops import StopScanner
from support.models import byte_tokenizer
from support.sentencepiece import sentencepiece_tokenizer

TOKENIZER = byte_tokenizer()
quick = settings(max_examples=300, derandomize=True, deadline=None, database=None)
texts = st.lists(st.sampled_from(["hello", " world", " ", "\n", "🙂", "한", "é", "x"]), max_size=12).map("".join)


@pytest.mark.parametrize("tokenizer", [byte_tokenizer(), sentencepiece_tokenizer()], ids=["bytes", "sentencepiece"])
@quick
@given(prompt=texts, answer=texts)
def test_the_pieces_join_into_the_text_after_the_prompt(tokenizer, prompt, answer):
    # After a special token, no tokenizer adds a leading space of its own.
    before, after = tokenizer.encode("x" + prompt).ids, tokenizer.encode("<s>" + answer).ids[1:]
    detokenizer = Detokenizer(tokenizer, before)
    assert "".join(map(detokenizer.push, after)) == answer


@quick
@given(st.lists(st.integers(0, 267), max_size=30))
def test_any_bytes_decode_as_they_would_at_once(tokens):
    assert "".join(map(Detokenizer(TOKENIZER, [0]).push, tokens)) == TOKENIZER.decode(tokens).rstrip("\ufffd")


def test_an_answer_may_finish_the_last_character_of_its_prompt():
    tokens = TOKENIZER.encode("a🙂b").ids
    assert "".join(map(Detokenizer(TOKENIZER, tokens[:3]).push, tokens[3:])) == "🙂b"


@quick
@given(st.text("ab", max_size=20), st.text("ab", min_size=1, max_size=5), st.integers(1, 4))
def test_a_stop_string_cuts_as_partition_does(text, stop, piece):
    scanner, released = StopScanner([stop]), ""
    for start in range(0, len(text), piece):
        released += "" if scanner.found else scanner.push(text[start : start + piece])
    assert (released + scanner.flush(), scanner.found) == (text.partition(stop)[0], stop if stop in text else None)


class CountingTokenizer:
    """A tokenizer that counts the tokens that it decodes."""

    def __init__(self, tokenizer):
        self.tokenizer, self.decoded = tokenizer, 0

    def decode(self, tokens, **options):
        self.decoded += len(tokens)
        return self.tokenizer.decode(tokens, **options)


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize("kind", ["special", "padding", "stray byte"])
def test_a_long_run_with_no_text_takes_linear_work(make, kind):
    tokenizer = make()
    stray = tokenizer.encode("é").ids[-1]
    tokens = [*[{"special": 1, "padding": 999, "stray byte": stray}[kind]] * 2000, *tokenizer.encode(" world").ids]
    counting, prompt = CountingTokenizer(tokenizer), tokenizer.encode("hello").ids
    assert "hello" + "".join(map(Detokenizer(counting, prompt).push, tokens)) == tokenizer.decode(prompt + tokens)
    assert counting.decoded < 30 * len(tokens)


@quick
@given(st.lists(st.tuples(st.sampled_from(["🙂", "\ufffd", "한", "x"]), st.slices(4), st.integers(0, 50)), max_size=6))
def test_long_runs_of_broken_characters_decode_as_they_would_at_once(runs):
    tokens = [token for text, part, count in runs for token in [*TOKENIZER.encode(text).ids[part], 1] * count]
    assert "".join(map(Detokenizer(TOKENIZER, [0]).push, tokens)) == TOKENIZER.decode(tokens).rstrip("\ufffd")
