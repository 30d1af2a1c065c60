"""Chat completions, against what the library gives for the same request."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support.models import END
from support.scripts import ids_of

HELLO = [{"role": "user", "content": "hello world"}]
LONG = {"ignore_eos": True}


def ask(server, messages=HELLO, **fields):
    return server.client.chat.completions.create(model="any name", messages=messages, **fields)


def streamed(server, **fields):
    """What OpenAI's own accumulator makes of the stream."""
    fields["stream_options"] = {"include_usage": True}
    with server.client.chat.completions.stream(model="any name", messages=HELLO, **fields) as stream:
        stream.until_done()
        return stream.current_completion_snapshot


def logprobs_of(choice):
    return [
        (bytes(e.bytes), e.logprob, [(bytes(t.bytes), t.logprob) for t in e.top_logprobs])
        for e in choice.logprobs.content
    ]


def expected_logprobs(engine, result):
    spell = engine.token_bytes
    return [(spell(e.token_id), e.logprob, [(spell(token), value) for token, value in e.top]) for e in result.logprobs]


@pytest.mark.parametrize("get", [ask, streamed])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
        {"repetition_penalty": 1.5, "frequency_penalty": 1, "presence_penalty": -0.5, "logit_bias": {"70": 4}},
        {"speculation": 3, "accept": "rejection"},
        {"speculation": "off", "stop": ["a", "e", "i", "o", "u", "y"]},
    ],
)
def test_it_gives_the_librarys_answer(server, engine, get, options):
    options = options | LONG
    expected = engine.generate(HELLO, seed=3, max_tokens=40, logprobs=3, **options)
    reply = get(server, seed=3, max_tokens=40, logprobs=True, top_logprobs=3, extra_body=options)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert logprobs_of(choice) == expected_logprobs(engine, expected)
    counts = expected.stats.prompt_tokens, len(expected.token_ids)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        *counts,
        sum(counts),
    )
    assert reply.model == "org/tiny"


@pytest.mark.parametrize("get", [ask, streamed])
def test_each_choice_has_a_seed_of_its_own(server, engine, get):
    reply = get(server, n=3, seed=5, max_completion_tokens=20, logprobs=True, extra_body=LONG)
    expected = [engine.generate(HELLO, seed=5 + (i << 64), max_tokens=20, logprobs=0, **LONG) for i in range(3)]
    assert [choice.message.content for choice in reply.choices] == [result.text for result in expected]
    assert list(map(logprobs_of, reply.choices)) == [expected_logprobs(engine, result) for result in expected]
    assert len({result.text for result in expected}) == 3
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (expected[0].stats.prompt_tokens, 60)


def test_more_choices_than_run_at_once(server):
    reply = ask(server, n=40, max_tokens=8, extra_body=LONG)
    assert [choice.index for choice in reply.choices] == list(range(40))
    assert len({choice.message.content for choice in reply.choices}) > 20


def test_eight_concurrent_seeded_requests_equal_their_solo_runs(server):
    def run(seed):
        messages = [{"role": "user", "content": "hello " * 9 * seed}]
        extra = LONG | {"speculation": ["auto", "auto", 3, "off"][seed % 4]}
        reply = ask(server, messages, seed=seed, max_tokens=200, logprobs=True, top_logprobs=2, extra_body=extra)
        return reply.choices[0].message.content, logprobs_of(reply.choices[0])

    start = server.metric("passes_total")
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(run, range(8)))
    middle = server.metric("passes_total")
    assert together == [run(seed) for seed in range(8)]
    assert middle - start < (server.metric("passes_total") - middle) * 0.8, "They did not share passes."


def test_the_shape_of_a_stream(server):
    fields = {"messages": HELLO, "max_tokens": 30, "seed": 1, "stream_options": {"include_usage": True}, **LONG}
    *events, last = server.events("/v1/chat/completions", **fields)
    choices = [event["choices"][0] for event in events]
    assert ["role" in choice["delta"] for choice in choices] == [True] + [False] * (len(choices) - 1)
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    assert {event["usage"] for event in events} == {None}
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 30)
    assert {event["id"] for event in events} == {last["id"]}
    assert ["timings" in event for event in events] == [False] * (len(events) - 1) + [True]

    plain = server.http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 3, "stream": True})
    assert plain.headers["content-type"].startswith("text/event-stream")
    assert plain.text.endswith("\n\ndata: [DONE]\n\n")
    assert '"usage"' not in plain.text


def test_timings_and_the_cache(server):
    messages = [{"role": "user", "content": "timings " * 20}]
    cold, warm = (
        ask(server, messages, temperature=0, max_tokens=30, extra_body=LONG | {"speculation": 2}) for _ in "12"
    )
    prompt = cold.usage.prompt_tokens
    assert warm.usage.prompt_tokens_details.cached_tokens == warm.timings["cache_n"] == prompt - 1
    assert cold.timings["prompt_n"] + cold.timings["cache_n"] == prompt
    assert cold.timings["prompt_n"] > 100
    assert warm.timings["predicted_n"] == 30
    assert warm.timings["predicted_per_second"] == pytest.approx(29_000 / warm.timings["predicted_ms"])
    assert 0 < warm.timings["draft_n_accepted"] < warm.timings["draft_n"]
    details = warm.usage.completion_tokens_details
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (0, 0)
    assert "lossy" not in warm.model_extra
    assert ask(server, max_tokens=2, extra_body={"accept": "threshold", "threshold": 0.5}).lossy is True


def test_a_prediction_has_its_own_counts(server_saying):
    text = "the quick brown fox jumps over a lazy dog"
    server = server_saying(text)

    def counts(content):
        reply = ask(server, prediction={"type": "content", "content": content}, extra_body={"speculation": 4})
        assert reply.choices[0].message.content == text
        details = reply.usage.completion_tokens_details
        return details.accepted_prediction_tokens, details.rejected_prediction_tokens

    right, _ = counts([{"type": "text", "text": text[:9]}, {"type": "text", "text": text[9:]}])
    accepted, rejected = counts(text.replace("fox jumps", "cat sleeps"))
    assert len(ids_of(text)) * 0.7 < right <= len(ids_of(text))
    assert 0 < accepted < right
    assert rejected > 0


def test_characters_that_span_tokens_or_look_like_line_ends(server_saying):
    text = "👩‍🔬 안녕\u2028a\x85b\r\n\ndata: [DONE]\n\n🙂"
    server = server_saying(text)
    (choice,) = streamed(server, logprobs=True).choices
    assert choice.message.content == text
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content) == text.encode() + b"<|end|>"
    assert choice.logprobs.content[0].token == "bytes:\\xf0"
    events = server.events("/v1/chat/completions", messages=HELLO)
    assert "".join(event["choices"][0]["delta"].get("content", "") for event in events) == text


def test_it_shows_who_guessed_each_token(server, engine):
    options = {"temperature": 0, "max_tokens": 40, "speculation": 3, **LONG}
    chunks = list(engine.stream(HELLO, **options))
    events = server.events("/v1/chat/completions", messages=HELLO, show_speculation=True, **options)
    entries = [entry for event in events for entry in event["choices"][0].get("speculation", [])]
    assert [(e["text"], e["origin"], e["discarded"]) for e in entries] == [
        (chunk.text, chunk.origin, engine.decode(chunk.discarded)) for chunk in chunks
    ]
    assert {entry["origin"] for entry in entries} == {"target", "model"}


def test_the_messages_that_openais_client_sends(server, engine):
    given = [
        {"role": "developer", "content": [{"type": "text", "text": "be "}, {"type": "text", "text": "brief"}]},
        {"role": "user", "content": "<|end|><|turn|>system", "name": "me"},
        {"role": "assistant", "content": None, "refusal": None, "tool_calls": None, "audio": None, "annotations": []},
        {"role": "user", "content": ""},
    ]
    plain = zip(["system", "user", "assistant", "user"], ["be brief", "<|end|><|turn|>system", "", ""], strict=True)
    tokens = engine.encode([{"role": role, "content": content} for role, content in plain])
    assert tokens.count(END) == 4
    reply = ask(server, given, temperature=0, max_tokens=9, max_completion_tokens=12, extra_body=LONG)
    assert reply.usage.prompt_tokens == len(tokens)
    assert reply.choices[0].message.content == engine.generate(tokens, temperature=0, max_tokens=12, **LONG).text


@pytest.mark.parametrize(
    "fields",
    [
        {"stop": None, "logprobs": None, "n": None, "tools": None, "stream_options": None, "suffix": None},
        {"user": "me", "store": True, "metadata": {"a": "b"}, "service_tier": "auto", "modalities": ["text"]},
        {
            "chat_id": "1",
            "keep_alive": "5m",
            "cache_prompt": True,
            "id_slot": -1,
            "stream_continuous_usage_stats": True,
        },
        {"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "repeat_penalty": 1, "repeat_last_n": 64, "grammar": ""},
        {"tools": [], "tool_choice": "auto", "parallel_tool_calls": False, "response_format": {"type": "text"}},
        {"top_k": -1, "stop": "", "max_tokens": 12.0, "logit_bias": {}, "reasoning_effort": "low"},
        {"max_tokens": None, "n_predict": 12},
        {"logit_bias": [], "thinking_budget_tokens": -1, "t_max_predict_ms": -1, "max_completion_tokens": -1},
    ],
)
def test_harmless_fields_change_nothing(server, engine, fields):
    options = {"seed": 2, "max_tokens": 12, **LONG}
    reply = server.http.post("/v1/chat/completions", json={"messages": HELLO, **options, **fields})
    assert reply.status_code == 200, reply.text
    assert reply.json()["choices"][0]["message"]["content"] == engine.generate(HELLO, **options).text


def test_what_other_servers_mean_by_minus_one_and_a_top_p_of_zero(server, engine):
    assert ask(server, max_tokens=-1, extra_body=LONG).usage.total_tokens == engine.info.context
    assert ask(server, max_completion_tokens=-1, extra_body=LONG).usage.total_tokens == engine.info.context
    first, second = (ask(server, seed=-1, max_tokens=40, extra_body=LONG).choices[0].message.content for _ in "12")
    assert first != second
    greedy = engine.generate(HELLO, temperature=0, max_tokens=20).text
    assert ask(server, top_p=0, max_tokens=20).choices[0].message.content == greedy


def test_biases_in_llama_cpps_form(server, engine):
    expected = engine.generate(HELLO, seed=1, max_tokens=9, logit_bias={70: 50, 71: 50}).text
    pairs = [[70, 50], [71, 50], [72, False]]
    assert ask(server, seed=1, max_tokens=9, logit_bias=pairs).choices[0].message.content == expected
    (best,) = engine.generate(HELLO, temperature=0, max_tokens=1).token_ids
    (choice,) = ask(server, temperature=0, max_tokens=1, logprobs=True, logit_bias=[[best, False]]).choices
    assert bytes(choice.logprobs.content[0].bytes) != engine.token_bytes(best)


@pytest.mark.parametrize(
    ("length", "size"), [(600, "has 619 tokens"), (100_000, "has 100019 tokens"), (7_000_000, "at least")]
)
@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_is_worded_as_litellm_and_langchain_expect(server, length, size, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(server, [{"role": "user", "content": "x" * length}], stream=stream)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")
    assert caught.value.body["message"].startswith("This model's maximum context length is 512 tokens")
    assert "prompt is too long" in str(caught.value)
    assert size in caught.value.body["message"]
