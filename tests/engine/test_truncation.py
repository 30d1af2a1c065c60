"""`truncate`. The reference is the engine's plain answer to the messages that should be left."""

import random
from itertools import pairwise

import pytest

from forecheck import ContextLengthError, Engine
from support.models import edited_copy

SYSTEM = {"role": "system", "content": "Be brief."}
GREEDY = {"temperature": 0, "max_tokens": 8}


def turns(count, seed=0):
    """A conversation that ends with a question, and whose messages differ in length."""
    lengths = random.Random(seed)
    roles = ["user", "assistant"] * count + ["user"]
    return [{"role": role, "content": f"{i}:" + "x" * lengths.randrange(20)} for i, role in enumerate(roles)]


def tool_round(number):
    call = {"id": f"c{number}", "function": {"name": "f", "arguments": f'{{"n": "<{number}>"}}'}}
    result = {"role": "tool", "tool_call_id": f"c{number}", "content": f"[{number}]"}
    return [{"role": "assistant", "tool_calls": [call]}, result]


@pytest.fixture(scope="module")
def roomy(tiny, tmp_path_factory):
    return Engine(edited_copy(tiny, tmp_path_factory.mktemp("roomy"), max_position_embeddings=2048), None, threads=1)


@pytest.mark.parametrize("count", [30, 5000])
def test_the_oldest_whole_turns_go_and_only_if_asked(tiny, foreign, cold, count):
    engine, messages = Engine(tiny, foreign, threads=1), turns(count)
    with pytest.raises(ContextLengthError):
        engine.generate([SYSTEM, *messages])
    result = engine.generate([SYSTEM, *messages], truncate=True, speculation=2, **GREEDY)
    kept = [SYSTEM, *messages[result.stats.truncated_messages :]]
    assert kept[1]["role"] == "user"
    assert 200 < result.stats.prompt_tokens <= 512 - 8
    assert engine.encode([SYSTEM, *messages], truncate=True, **GREEDY) == engine.encode(kept)
    assert result.token_ids == cold(kept, **GREEDY).token_ids


def test_what_fits_with_its_answer_stays_whole(engine):
    messages = [*turns(1), {"role": "assistant", "content": "a"}, {"role": "user", "content": ""}]
    messages[-1]["content"] = "x" * (500 - len(engine.encode(messages)))
    whole, last = engine.encode(messages), engine.encode(messages[-1:])
    assert (len(whole), engine.encode(messages, truncate=True, max_tokens=12)) == (500, whole)
    assert len(engine.encode(messages, truncate=True, max_tokens=13)) < 500
    assert engine.encode(messages, truncate=True) == last  # It takes some of the answer's quarter.


@pytest.mark.parametrize("prompt", ["x" * 600, [SYSTEM, *turns(3)[:-1], {"role": "user", "content": "x" * 600}]])
def test_no_text_is_ever_cut(engine, prompt):
    with pytest.raises(ContextLengthError):
        engine.generate(prompt, truncate=True)


def test_a_conversation_of_long_tokens_is_not_cut_for_its_characters(real_engine):
    messages = [each | {"content": " internationalisation" * 60} for each in turns(20)]
    assert real_engine.encode(messages, truncate=True) == real_engine.encode(messages)


def test_a_growing_conversation_seldom_changes_its_beginning(roomy):
    messages = turns(100)
    prompts = [roomy.encode([SYSTEM, *messages[:end]], truncate=True) for end in range(101, 202, 2)]
    assert all(700 < len(prompt) <= 1536 for prompt in prompts)
    changes = sum(later[:600] != earlier[:600] for earlier, later in pairwise(prompts))
    assert 0 < changes <= len(prompts) / 8


@pytest.mark.parametrize("interruption", [[], [{"role": "user", "content": "Go on."}]])
@pytest.mark.parametrize("rounds_per_turn", [1, 60])
def test_calls_stay_with_their_results_and_their_question(roomy, rounds_per_turn, interruption):
    messages = [SYSTEM]
    for number in range(60):
        call, result = tool_round(number)
        question = [{"role": "user", "content": f"Task {number}."}] * (number % rounds_per_turn == 0)
        messages += [*question, call, *interruption, result]
    prompt = roomy.decode(roomy.encode(messages, truncate=True))
    called, answered = ([n for n in range(60) if form.format(n) in prompt] for form in ("<{}>", "[{}]"))
    assert called == answered == list(range(called[0], 60))
    assert 0 < called[0] < 58
    assert "Be brief." in prompt
    assert f"Task {called[0] - called[0] % rounds_per_turn}." in prompt
