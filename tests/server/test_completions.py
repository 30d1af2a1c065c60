"""Completions, and the prompt logprobs that evaluation harnesses read."""

import pytest

from forecheck import Engine
from support.models import END
from support.scripts import ids_of, reciting
from support.servers import serving_engine, spy_on_tokenising

LONG = {"ignore_eos": True}


def complete(server, prompt, **fields):
    """OpenAI's types deny the nulls that belong on this route, so they are not enforced."""
    client = server.client.with_options(_extra_kwargs={"_strict_response_validation": False})
    return client.completions.create(model="any", prompt=prompt, **fields)


@pytest.mark.parametrize("prompts", [["hello"], [[5, 6, 7]], ["hello", "world <|end|>"], [[5], [6, 7], [8, 9, 10]]])
def test_every_kind_of_prompt(server, engine, prompts):
    given = prompts[0] if len(prompts) == 1 else prompts
    reply = server.client.completions.create(model="any", prompt=given, n=2, seed=4, extra_body=LONG)
    expected = [engine.generate(p, seed=4 + (i << 64), max_tokens=16, **LONG) for p in prompts for i in range(2)]
    assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
        (index, result.text, "length") for index, result in enumerate(expected)
    ]
    assert reply.usage.prompt_tokens == sum(len(engine.encode(prompt)) for prompt in prompts)
    assert reply.usage.completion_tokens == 32 * len(prompts)


def test_what_lm_eval_reads_agrees_with_transformers(tiny):
    import torch
    from transformers import AutoModelForCausalLM

    prompts = [ids_of("hello world, 안녕"), ids_of("hello"), ids_of("a" * 300)]
    reference = AutoModelForCausalLM.from_pretrained(tiny)
    with serving_engine(Engine(tiny, None, weights="f32")) as server:
        # The second time, the prompts are in the cache, which holds no logprobs.
        replies = [complete(server, prompts, temperature=0, max_tokens=1, logprobs=1, echo=True, seed=1) for _ in "12"]
    assert replies[0].choices == replies[1].choices
    for prompt, choice in zip(prompts, replies[0].choices, strict=True):
        with torch.no_grad():
            expected = reference(torch.tensor([prompt])).logits[0].log_softmax(-1)
        own, best = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
        assert (own[0], best[0]) == (None, None)
        following = [*prompt[1:], expected[-1].argmax()]
        assert own[1:] == pytest.approx(expected[range(len(prompt)), following].tolist(), abs=0.02)
        assert [max(top.values()) for top in best[1:]] == pytest.approx(expected.max(-1).values.tolist(), abs=0.02)
        assert own[-1] == max(best[-1].values())


def test_the_end_token_has_its_entry(toy_server):
    choice = complete(toy_server(reciting([END])), [5, 6], temperature=0, max_tokens=1, logprobs=1, echo=True).choices[
        0
    ]
    assert (choice.text, choice.finish_reason) == ('"#', "stop")
    assert choice.logprobs.tokens == ['"', "#", "<|end|>"]
    assert len(choice.logprobs.token_logprobs) == len(choice.logprobs.top_logprobs) == 3


def test_a_prompt_can_be_scored_without_an_answer(server, engine):
    reply = complete(server, "hello é world", max_tokens=0, logprobs=0, echo=True)
    (choice,) = reply.choices
    expected = engine.generate("hello é world", max_tokens=1, prompt_logprobs=0).prompt_logprobs
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == ("hello é world", "length", 0)
    assert choice.logprobs.tokens == ["hello", " ", "bytes:\\xc3", "bytes:\\xa9", " wor", "ld"]
    assert choice.logprobs.text_offset == [0, 5, 6, 6, 7, 11]
    assert choice.logprobs.token_logprobs == [None, *(entry.logprob for entry in expected)]
    assert complete(server, [7], max_tokens=0, logprobs=2, echo=True).choices[0].logprobs.token_logprobs == [None]


@pytest.mark.parametrize("echo", [False, True])
def test_offsets_count_from_the_start_of_the_prompt(toy_server, echo):
    text = "hello 안녕 world"
    server = toy_server(reciting([*ids_of(text), END]))
    (choice,) = complete(server, ids_of("hello "), temperature=0, logprobs=0, echo=echo).choices
    assert choice.text == text[0 if echo else 6 :]
    assert choice.logprobs.text_offset == [0, 5, 6, 6, 6, 7, 7, 7, 8, 12, 14][0 if echo else 2 :]


@pytest.mark.parametrize("fields", [{}, {"echo": True}, {"logprobs": 2}, {"echo": True, "logprobs": 2}])
def test_a_stream_joins_to_the_whole_reply(server, fields):
    fields = fields | {"prompt": ["hello", "world"], "n": 2, "seed": 8, "max_tokens": 25, "extra_body": LONG}
    whole = complete(server, **fields)
    *chunks, last = complete(server, stream=True, stream_options={"include_usage": True}, **fields)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        for name, column in choice.logprobs or ():
            assert [entry for part in parts for entry in getattr(part.logprobs, name)] == column


def test_a_scored_prompt_is_tokenised_once_and_a_long_one_not_to_its_end(toy_server, monkeypatch):
    server, seen = toy_server(reciting([END])), []
    spy_on_tokenising(server.engine, monkeypatch, seen.append)
    fields = {"max_tokens": 0, "logprobs": 0, "echo": True}
    assert complete(server, "hello world", **fields).choices[0].text == "hello world"
    assert seen.count("hello world") == 1
    refusal = server.http.post("/v1/completions", json=fields | {"prompt": "a b " * 200_000}).json()["error"]
    assert (refusal["code"], "at least" in refusal["message"]) == ("context_length_exceeded", True)
