"""A thought is closed at its budget, in the same way with and without speculation."""

import math

import pytest

from forecheck import Engine, OptionError
from support import templates
from support.scripts import Replay, ToyModel, outcome, toy_engine, wrong_at
from support.structures import QUESTION, QWEN_STYLE, SCHEMA


def endless_thinker(folder, opening, closing, answer, thought="hm"):
    """A model that thinks without end, and gives its answer once it finds its thought closed."""
    model = ToyModel(None)
    model.vocab_size = 300
    engine = toy_engine([folder], model)
    start, pieces = len(engine.encode(QUESTION)), [engine.token_bytes(token) for token in range(300)]

    def predict(history):
        said = b"".join(pieces[token] for token in history[start:])
        _, is_closed, after = said.partition(closing.encode())
        text, said = (answer + "<|end|>", after) if is_closed else (opening + thought * 99, said)
        rest = text.encode()[len(said) :]
        return {max((i for i, p in enumerate(pieces) if rest.startswith(p)), key=lambda i: len(pieces[i])): 1.0}

    model.predict = predict
    return engine


@pytest.mark.parametrize(
    ("template", "kind", "opening", "closing", "header"),
    [
        *((QWEN_STYLE, kind, "<think>", "</think>", "") for kind in ("added", "special", "plain")),
        (templates.GEMMA, "added", "<|channel>thought", "<channel|>", ""),
        (templates.MISTRAL, "special", "[THINK]", "[/THINK]", ""),
        (
            templates.HARMONY,
            "special",
            "<|channel|>analysis<|message|>",
            "<|stop|><|turn|>assistant",
            "<|channel|>final<|message|>",
        ),
    ],
)
@pytest.mark.parametrize("options", [{}, {"json_schema": {"type": "integer"}}])
@pytest.mark.parametrize("budget", [0, 6])
def test_the_answer_follows_a_thought_of_that_many_tokens(
    folder_with, template, kind, opening, closing, header, options, budget
):
    engine = endless_thinker(folder_with(template, kind), opening, closing, header + "42")
    result = engine.generate(QUESTION, thinking_budget=budget, max_tokens=80, temperature=0, **options)
    assert (result.reasoning, result.text, result.finish_reason) == ("hmhmhm"[:budget], "42", "stop")


def test_a_character_is_finished_first(folder_with):
    engine = endless_thinker(folder_with(), "<think>", "</think>", "42", thought="語")
    result = engine.generate(QUESTION, thinking_budget=4, max_tokens=40, temperature=0)
    assert (result.reasoning, result.text) == ("語語", "42")


def test_a_shorter_thought_and_an_answer_without_one_are_left_alone(scripted_stream):
    for text in ("<think>Hm.</think>A longer answer.", "A longer answer."):
        chunks = scripted_stream(text, QUESTION, thinking_budget=5)
        assert "".join(chunk.text for chunk in chunks) == "A longer answer."


@pytest.mark.parametrize("options", [{}, {"json_schema": SCHEMA}])
def test_speculation_changes_nothing_and_logprobs_stay_the_models(folder_with, sibling, options):
    engine = Engine(folder_with(QWEN_STYLE + "<think>"), sibling)
    (closing,) = engine.encode("</think>")
    options = options | {"thinking_budget": 9, "max_tokens": 30, "seed": 3, "logprobs": 1, "ignore_eos": True}
    options["logit_bias"] = {closing: -math.inf}
    plain = engine.generate(QUESTION, speculation="off", **options)
    place = plain.token_ids.index(closing)
    assert 9 <= place <= 12
    whole = engine.encode(QUESTION) + plain.token_ids
    scored = engine.generate(whole, prompt_logprobs=1, max_tokens=1).prompt_logprobs
    assert plain.logprobs[place] == scored[place - len(plain.token_ids)]
    for way in [{"speculation": 4}, {"drafter": Replay(whole)}, {"drafter": Replay(whole, wrong_at(2))}]:
        assert outcome(engine.generate(QUESTION, **way, **options)) == outcome(plain)


def test_a_budget_is_a_whole_number_from_zero(padded_engine):
    with pytest.raises(OptionError, match="thinking_budget"):
        padded_engine.generate(QUESTION, thinking_budget=-1)
