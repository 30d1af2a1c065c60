"""Other servers' fields have their meaning on every API, streamed and not."""

import contextlib
import itertools

import anthropic
import ollama
import openai
import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from forecheck.server.state.model_names import ModelName
from forecheck.server.state.served_model import ServedModel
from support.apis import CHATS, COMPLETIONS, HELLO, ask, objects_of, prompt_of
from support.models import END
from support.scripts import ToyModel, ids_of, toy_engine
from support.servers import serving_engine

CHAT, RESPONSES, MESSAGES, OLLAMA_CHAT, OLLAMA_GENERATE = CHATS
LETTERS = dict(zip(ids_of("wxyz"), (0.4, 0.3, 0.2, 0.1), strict=True))
STORED = {"repetition_penalty": 3, "repetition_window": 2, "top_k": 2, "top_p": 0.9, "temperature": 0.5}
EVERY_WAY = list(itertools.product(CHATS + COMPLETIONS, [False, True]))


@contextlib.contextmanager
def serving_letters(folder, defaults):
    engine = toy_engine([folder], ToyModel(lambda history: LETTERS))
    with serving_engine([ServedModel.from_engine(engine, ModelName("letters"), defaults)]) as server:
        server.engine = engine
        yield server


@pytest.fixture(scope="module")
def letters(tiny):
    """A server with the defaults `STORED`, whose model draws from four letters at random."""
    with serving_letters(tiny, STORED) as server:
        yield server


@pytest.mark.parametrize(
    ("fields", "changes"),
    [
        ({"repeat_last_n": 1}, {"repetition_window": 1}),
        ({"repeat_last_n": -1}, {"repetition_window": 0}),
        ({"repeat_last_n": 0}, {"repetition_penalty": 1}),
        ({"repeat_penalty": 1.2}, {"repetition_penalty": 1.2}),
        ({"repetition_penalty": 9, "repeat_last_n": 3}, {"repetition_penalty": 9, "repetition_window": 3}),
        ({"samplers": ["temperature"]}, {"repetition_penalty": 1, "top_k": 0, "top_p": 1}),
        ({"samplers": "ek"}, {"temperature": 1, "top_p": 1}),
        ({"samplers": ["top_k", "top_p", "infill"]}, {"repetition_penalty": 1, "temperature_last": True}),
    ],
    ids=str,
)
def test_each_sampling_field_sets_only_itself(letters, fields, changes):
    shared = {"seed": 3, "max_tokens": 24}
    expected = {
        str(prompt): letters.engine.generate(prompt, **STORED | changes, **shared).text for prompt in (HELLO, "hello")
    }
    assert expected["hello"] != letters.engine.generate("hello", **STORED, **shared).text
    for path, stream in EVERY_WAY:
        assert ask(letters, path, stream, shared | fields).text == expected[str(prompt_of(path))], path


def test_the_place_of_the_temperature_among_the_samplers(letters):
    def drawn(*samplers):
        return set(ask(letters, CHAT, False, {"samplers": samplers, "min_p": 0.4, "seed": 1, "max_tokens": 99}).text)

    # At a temperature of 0.5, the third letter has a quarter of the first one's probability, and not a half.
    assert (drawn("temperature", "min_p"), drawn("min_p", "temperature")) == (set("wx"), set("wxy"))


def test_the_largest_seed_of_32_bits_is_random(letters):
    options = {"seed": 4294967295, "max_tokens": 60, "samplers": ["dry"]}
    texts = [ask(letters, path, stream, options).text for path, stream in EVERY_WAY]
    assert len(set(texts)) == len(texts)


def test_fields_that_the_other_server_ignores(letters):
    def same(path, options=None, **fields):
        plain = {"seed": 1, "max_tokens": 9}
        expected = ask(letters, path, False, plain)
        return all(ask(letters, path, way, plain | (options or {}), **fields) == expected for way in (False, True))

    for path in (CHAT, RESPONSES, MESSAGES, *COMPLETIONS):
        assert same(path, max_new_tokens=9, num_predict=9, tfs_z=0.5, best_of=1, speed="fast", models=["a"])
    for path in (OLLAMA_CHAT, OLLAMA_GENERATE):
        assert same(path, {"tfs_z": 0.5, "mirostat": 2, "system": "a"}, num_predict=2, max_output_tokens=2)
    assert same(OLLAMA_CHAT, system="Be brief.", template="{{ .Prompt }}", tool_choice="required")


@pytest.mark.parametrize(
    ("path", "parameters"),
    [(CHAT, CompletionCreateParamsBase), (RESPONSES, ResponseCreateParamsBase), (MESSAGES, MessageCreateParamsBase)],
)
def test_no_field_of_a_vendors_own_client_is_taken_for_a_misspelling(letters, path, parameters):
    for name in parameters.__annotations__:
        assert "Did you mean" not in letters.http.post(path, json={name: "fast"}).text


def test_reasoning_settings_reach_the_template(server_saying, monkeypatch):
    server, seen = server_saying("<think>Hm.</think>So."), []

    def noting(*arguments, real=server.engine.astream_batch, **options):
        seen.append(options["template_options"])
        return real(*arguments, **options)

    monkeypatch.setattr(server.engine, "astream_batch", noting)
    for path, stream in itertools.product([CHAT, RESPONSES], [False, True]):
        for fields, variables in [
            ({"reasoning": {"effort": "high"}}, {"reasoning_effort": "high", "enable_thinking": True}),
            ({"reasoning_effort": "minimal"}, {"reasoning_effort": "minimal", "enable_thinking": True}),
            ({"reasoning": {"enabled": False}}, {"enable_thinking": False}),
            ({"thinking": {"type": "adaptive"}}, {"enable_thinking": True}),
        ]:
            ask(server, path, stream, fields)
            assert seen[-1] == variables
        assert ask(server, path, stream, {"reasoning": {"exclude": True}}) == ("So.", "")


def test_every_name_for_a_thinking_budget(toy_server):
    opening, closing = ids_of("<think>"), ids_of("</think>")

    def ponder(history):
        """A model that reasons for ever, and answers only once its reasoning is closed."""
        turn = ids_of("<|turn|>assistant\n")
        written = list(history[len(history) - history[::-1].index(turn[0]) - 1 + len(turn) :])
        if len(written) < len(opening):
            return {opening[len(written)]: 1.0}
        if not any(written[i : i + len(closing)] == closing for i in range(len(written))):
            return {ids_of("m")[0]: 1.0}
        return {END if written[-1] == ids_of("!")[0] else ids_of("!")[0]: 1.0}

    server, limit = toy_server(ToyModel(ponder)), {"max_tokens": 40}
    expected = server.engine.generate(HELLO, thinking_budget=5, **limit)
    assert expected.text == "!" and 0 < len(expected.reasoning) <= 5
    names = ["thinking_budget", "thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens"]
    anthropics = {"thinking": {"type": "enabled", "budget_tokens": 5}}
    cases = [(path, {}, {name: 5}) for path in (CHAT, RESPONSES, OLLAMA_CHAT, OLLAMA_GENERATE) for name in names]
    cases += [(path, {}, {"reasoning": {"max_tokens": 5}}) for path in (CHAT, RESPONSES)]
    cases += [(CHAT, {}, anthropics), (MESSAGES, {}, anthropics), (OLLAMA_CHAT, {"thinking_budget": 5}, {})]
    cases += [(MESSAGES, {}, {"thinking": {"type": "adaptive"}, "thinking_budget": 5})]
    for (path, options, fields), stream in itertools.product(cases, [False, True]):
        assert ask(server, path, stream, limit | options, **fields) == ("!", expected.reasoning), (path, fields)
    assert ask(server, CHAT, False, limit, thinking_budget_tokens=0) == ("!", "")
    assert ask(server, CHAT, False, limit, thinking_budget_tokens=-1).text == ""


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_turns_out_to_break_its_schema_fails_in_each_client(server_saying, stream):
    server = server_saying('["b", "b"]')
    schema = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    form, shared = {"name": "a", "schema": schema}, {"model": "any", "stream": stream}
    for error, create, fields in [
        (
            openai.APIError,
            server.client.chat.completions.create,
            {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": form}},
        ),
        (
            openai.APIError,
            server.client.responses.create,
            {"input": "a", "text": {"format": {"type": "json_schema"} | form}},
        ),
        (
            anthropic.APIError,
            server.anthropic.messages.create,
            {
                "messages": HELLO,
                "max_tokens": 99,
                "output_config": {"format": {"type": "json_schema", "schema": schema}},
            },
        ),
        (ollama.ResponseError, server.ollama.chat, {"messages": HELLO, "format": schema}),
        (ollama.ResponseError, server.ollama.generate, {"prompt": "a", "format": schema}),
    ]:
        with pytest.raises(error, match="uniqueItems"):
            list(create(**shared, **fields))
    for path in COMPLETIONS:
        body = {"prompt": "<|turn|>assistant\n", "json_schema": schema, "stream": stream}
        reply = server.http.post(path, json=body)
        assert '{"error":{' in reply.text and "uniqueItems" in reply.text
        assert not any(ending in reply.text for ending in ('"stop":true', '"finish_reason":"stop"', "[DONE]"))


@pytest.mark.parametrize("stream", [False, True])
def test_both_kinds_of_client_read_completions_without_v1(letters, stream):
    options = {"seed": 1, "n_predict": 20, "n_probs": 2}
    expected = letters.engine.generate("hello", **STORED, seed=1, max_tokens=20, logprobs=2)
    wanted = [(own.token_id, pytest.approx(own.logprob), [token for token, _ in own.top]) for own in expected.logprobs]
    for path in ("/completion", "/completions"):
        reply = letters.http.post(path, json={"prompt": "hello", "stream": stream, **options})
        parts = objects_of(reply)
        assert "".join(part["content"] for part in parts) == expected.text and "[DONE]" not in reply.text
        assert [part["stop"] for part in parts] == [False] * (len(parts) - 1) + [True]
        assert (parts[-1]["stop_type"], parts[-1]["tokens_predicted"]) == ("limit", 20)
        entries = [entry for part in parts for entry in part.get("completion_probabilities", ())]
        assert [(e["id"], e["logprob"], [top["id"] for top in e["top_logprobs"]]) for e in entries] == wanted
    for base in (letters.url, f"{letters.url}/v1"):
        client = letters.client.with_options(base_url=base).with_options(
            _extra_kwargs={"_strict_response_validation": False}
        )
        reply = client.completions.create(model="any", prompt="hello", stream=stream, extra_body=options)
        choices = [part.choices[0] for part in (reply if stream else [reply])]
        assert ("".join(each.text for each in choices), choices[-1].finish_reason) == (expected.text, "length")
        logprobs = [each.logprobs for each in choices if each.logprobs]
        assert "".join(token for each in logprobs for token in each.tokens) == expected.text
        assert [entry["id"] for each in logprobs for entry in each.content] == expected.token_ids


def test_where_the_two_kinds_of_completions_differ(letters):
    def post(**fields):
        return letters.http.post("/completions", json={"prompt": "hello", **fields}).json()

    assert (post(model="any")["usage"]["completion_tokens"], post()["usage"]["total_tokens"]) == (16, 512)
    assert len(post(model="any", n=2)["choices"]) == 2
    for fields in ({"n": 2}, {"n_cmpl": 2, "model": "any"}):
        assert [len(each["content"]) for each in post(n_predict=3, **fields)] == [3, 3]
