"""What clients of llama-server and of vLLM expect."""

import json

import pytest

from support.apis import HELLO
from support.models import END, byte_tokenizer, write_tiny
from support.scripts import ToyModel, ids_of, toy_engine
from support.servers import serving_engine

CODE = "x = 1\n    y = 2\n\n    z\n  w"


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    """A server whose model fills any middle with `CODE`."""
    tokenizer, folder = byte_tokenizer(), write_tiny(tmp_path_factory.mktemp("coder"), vocab_size=300)
    tokenizer.add_special_tokens(["<fim_prefix>", "<fim_suffix>", "<fim_middle>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    answer, middle = [*ids_of(CODE), END], tokenizer.token_to_id("<fim_middle>")
    model = ToyModel(lambda history: {answer[history[::-1].index(middle) % len(answer)]: 1.0})
    model.vocab_size = 300
    with serving_engine(toy_engine([folder], model)) as server:
        yield server


def post(server, path, **fields):
    reply = server.http.post(path, json=fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_filling_in_on_each_route(coder):
    reply = post(coder, "/infill", input_prefix="a", prompt="b", input_suffix="c")
    assert (reply["content"], reply["stop_type"], reply["tokens_evaluated"]) == (CODE, "eos", 6)
    completion = coder.client.completions.create(model="any", prompt="ab", suffix="c", max_tokens=99)
    assert (completion.choices[0].text, completion.usage.prompt_tokens_details.cached_tokens) == (CODE, 5)
    assert coder.ollama.generate("any", "ab", suffix="c").response == CODE
    events = coder.events("/infill", input_prefix="a", input_suffix="", stop=["z"])
    assert ("".join(e["content"] for e in events), events[-1]["stopping_word"]) == (CODE.partition("z")[0], "z")


def test_continue_learns_that_the_model_fills_in(coder):
    assert ".Suffix" in coder.ollama.show("any").template


def test_what_an_editor_sends(coder):
    fields = {"input_prefix": "a", "input_suffix": "", "input_extra": [{"text": "b", "time": 1, "filename": "c"}]}
    fields |= {"id_slot": 0, "samplers": ["top_k", "infill"], "cache_prompt": True, "t_max_prompt_ms": 500}
    reply = post(coder, "/infill", n_indent=4, response_fields=["content", "timings/predicted_n", "none"], **fields)
    assert reply == {"content": CODE[:-1], "timings/predicted_n": len(ids_of(CODE))}
    assert post(coder, "/infill", t_max_predict_ms=1e-6, **fields)["content"] == "x = 1\n"
    assert post(coder, "/infill", n_predict=0, **fields)["content"] == ""
    assert [each["content"] for each in post(coder, "/infill", n_cmpl=2, **fields)] == [CODE] * 2


def test_tokens_and_back(server, engine):
    text = "hello é<|end|>"
    tokens = post(server, "/tokenize", content=text)["tokens"]
    assert tokens == ids_of(text) == post(server, "/tokenize", prompt=text)["tokens"]
    assert post(server, "/detokenize", tokens=tokens) == {"content": text, "prompt": text}
    pieces = post(server, "/tokenize", content="helloé", with_pieces=True)["tokens"]
    assert [each["piece"] for each in pieces] == ["hello", [0xC3], [0xA9]]
    assert post(server, "/tokenize", content="")["tokens"] == []
    assert post(server, "/tokenize", messages=HELLO, model="any")["tokens"] == engine.encode(HELLO)
    assert post(server, "/apply-template", messages=HELLO)["prompt"] == engine.decode(engine.encode(HELLO))
    assert server.http.post("/detokenize", json={"tokens": [-1]}).status_code == 400
    assert server.http.get("/props").json()["default_generation_settings"]["n_ctx"] == 512


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"repeat_penalty": 9}, {"repetition_penalty": 9, "repetition_window": 64}),
        ({"repeat_penalty": 9, "repeat_last_n": -1}, {"repetition_penalty": 9}),
        ({"repeat_penalty": 9, "repeat_last_n": 0}, {}),
        ({"grammar": "root ::= [a-c]{9}"}, {"grammar": "root ::= [a-c]{9}"}),
        ({"json_schema": {"enum": ["a", "b"]}}, {"json_schema": {"enum": ["a", "b"]}}),
        ({"grammar": "", "json_schema": {}}, {}),
    ],
)
def test_fields_on_the_routes_without_v1(server, engine, fields, options):
    shared = {"temperature": 0, "max_tokens": 90}
    reply = post(server, "/chat/completions", messages=HELLO, **shared, **fields)
    assert reply["choices"][0]["message"]["content"] == engine.generate(HELLO, **shared, **options).text
    expected = engine.generate("hello", **shared, **options).text
    assert post(server, "/completions", prompt="hello", **shared, **fields)["choices"][0]["text"] == expected
    assert post(server, "/completion", prompt="hello", **shared, **fields)["content"] == expected


def test_a_last_message_is_continued_only_on_request(server, engine):
    fields = {"messages": [*HELLO, {"role": "assistant", "content": "a"}], "temperature": 0, "max_tokens": 9}
    begun = "<s><|turn|>user\nhello<|end|><|turn|>assistant\na"
    for more, prompt in [({}, begun + "<|end|><|turn|>assistant\n"), ({"continue_final_message": True}, begun)]:
        reply = post(server, "/v1/chat/completions", **fields, **more)
        assert reply["choices"][0]["message"]["content"] == engine.generate(prompt, temperature=0, max_tokens=9).text


def test_running_counts(server):
    counting = {"include_usage": True, "continuous_usage_stats": True}
    fields = {"messages": HELLO, "max_tokens": 40, "ignore_eos": True, "logprobs": True, "stream_options": counting}
    events, seen = server.events("/v1/chat/completions", **fields), 0
    for event in events[:-1]:
        seen += len((event["choices"][0]["logprobs"] or {"content": []})["content"])
        assert seen <= event["usage"]["completion_tokens"] <= 40
        assert event["usage"]["prompt_tokens"] == events[-1]["usage"]["prompt_tokens"]
    assert events[-2]["usage"]["completion_tokens"] == seen == 40


def test_what_agents_send_back(server):
    def prompt(*messages):
        reply = server.http.post("/apply-template", content=json.dumps({"messages": [*HELLO, *messages]}))
        return reply.json()["prompt"]

    assert "a\ufffd<|end|>" in prompt({"role": "tool", "content": "a\ud83d"})
    assert "\ufffd🙂\\ud83d" in prompt({"role": "tool", "content": "\ude42🙂\\ud83d"})
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "So."}]
    assert prompt({"role": "assistant", "content": parts}) == prompt({"role": "assistant", "content": "So."})
