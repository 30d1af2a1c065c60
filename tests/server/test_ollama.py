"""Ollama's routes, through its own client."""

import json

import ollama
import pytest

from support.apis import HELLO
from support.servers import wait_until

SCHEMA = {"type": "object", "properties": {"x": {"enum": [1, 2]}}, "required": ["x"], "additionalProperties": False}
CALLS = "\n".join(f'<tool_call>\n{{"name": "add", "arguments": {{"x": {x}}}}}\n</tool_call>' for x in (1, 2))
both_ways = pytest.mark.parametrize("stream", [False, True])


def add(x: int):
    """Adds.

    Args:
        x: A number.
    """


def parts(method, stream, **fields):
    reply = method("any", stream=stream, **fields)
    found = list(reply) if stream else [reply]
    assert [part.done for part in found] == [False] * (len(found) - 1) + [True]
    return found


@both_ways
def test_it_gives_the_librarys_answer(server, engine, stream):
    sampling = {"seed": 2, "temperature": 0.8, "top_k": 40}
    options = sampling | {"num_predict": 30, "repeat_penalty": 3, "repeat_last_n": 4, "num_ctx": 9, "mirostat": 0}
    own = sampling | {"max_tokens": 30, "repetition_penalty": 3, "repetition_window": 4}
    expected, found = engine.generate(HELLO, **own), parts(server.ollama.chat, stream, messages=HELLO, options=options)
    assert "".join(part.message.content for part in found) == expected.text
    counts = expected.stats.prompt_tokens, len(expected.token_ids), expected.finish_reason
    assert (found[-1].prompt_eval_count, found[-1].eval_count, found[-1].done_reason) == counts
    for raw, prompt in [(False, HELLO), (True, "hello")]:
        found = parts(server.ollama.generate, stream, prompt="hello", raw=raw, options=options)
        assert "".join(part.response for part in found) == engine.generate(prompt, **own).text


@both_ways
def test_thinking_and_whole_calls(server_saying, stream):
    server = server_saying(f"<think>\nHm.\n</think>\n\nSo.\n{CALLS}")

    def answer(**fields):
        messages = [part.message for part in parts(server.ollama.chat, stream, tools=[add], think=True, **fields)]
        texts = ["".join(getattr(each, name) or "" for each in messages) for name in ("thinking", "content")]
        return *texts, [call for each in messages for call in each.tool_calls or ()]

    thought, text, calls = answer(messages=HELLO)
    assert (thought, text, [call.function.arguments for call in calls]) == ("Hm.", "So.", [{"x": 1}, {"x": 2}])
    later = [
        *HELLO,
        ollama.Message(role="assistant", tool_calls=calls),
        {"role": "tool", "tool_name": "add", "content": "3"},
    ]
    assert answer(messages=later)[2] == calls
    assert answer(messages=HELLO, options={"num_predict": len(CALLS) + 6})[2] == calls[:1]


def test_a_format(roomy_server):
    reply = roomy_server.ollama.chat("any", HELLO, format=SCHEMA, options={"seed": 1})
    assert json.loads(reply.message.content)["x"] in (1, 2)
    assert roomy_server.ollama.generate("any", "hi", format="json", options={"num_predict": 1}).response == "{"


def test_a_context_carries_the_conversation_on(server_saying):
    server = server_saying("So.")
    first = server.ollama.generate("any", "hello", system="Be brief.")
    second = server.ollama.generate("any", "hello", context=first.context)
    whole = [{"role": "system", "content": "Be brief."}, *HELLO, {"role": "assistant", "content": "So."}, *HELLO]
    assert second.prompt_eval_count == len(server.engine.encode(whole))


def test_reports_and_loading(server):
    (listed,), (running,), shown = server.ollama.list().models, server.ollama.ps().models, server.ollama.show("any")
    assert (listed.model, len(listed.digest), running.context_length) == ("org/tiny", 64, 512)
    assert (shown.capabilities, shown.modelinfo["llama.context_length"]) == (["completion", "tools"], 512)
    assert server.ollama.generate("any").done_reason == "load"
    assert server.ollama.ps().models[0].expires_at.year == 2318
    assert server.http.get("/api/version").json()["version"].count(".") == 2


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": "x" * 600}, "too long"),
        ({"options": {"typical_p": 0.5}}, "typical_p"),
        ({"options": {"temprature": 1}}, "Did you mean"),
        ({"options": {"temperature": -1}}, "temperature"),
        ({"images": [b"picture"]}, "images"),
        ({"template": "{{ .Prompt }"}, "The Go template cannot be run"),
        ({"template": "{{ .Prompt }}", "raw": True}, "raw mode"),
        ({"context": [1, 999]}, "context"),
        ({"suffix": "end"}, "filling in"),
    ],
)
def test_errors_have_ollamas_shape(server, fields, words):
    with pytest.raises(ollama.ResponseError) as caught:
        list(server.ollama.generate("any", stream=True, **{"prompt": "hi"} | fields))
    assert caught.value.status_code == 400 and isinstance(caught.value.error, str) and words in caught.value.error


def test_closing_a_stream_cancels(roomy_server):
    before = roomy_server.metric("answers_total", ending="cancelled")
    stream = roomy_server.ollama.chat("any", HELLO, stream=True, options={"ignore_eos": True})
    assert not next(stream).done
    stream.close()
    wait_until(lambda: roomy_server.metric("answers_total", ending="cancelled") == before + 1)
