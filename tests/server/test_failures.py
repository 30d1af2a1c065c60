"""The server's own failures are a 5xx, and large requests keep nobody waiting."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from forecheck.errors import CacheMemoryError
from forecheck.server.pipeline.runner import LARGE_BODY_BYTES
from support.models import edited_copy
from support.scripts import ToyModel, ids_of, toy_engine
from support.servers import PATIENCE, serving_engine, wait_until

CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2, "model": "any", "temperature": 1}


def raising(error):
    def predict(history):
        raise error

    return predict


@pytest.mark.parametrize(
    ("predict", "status", "code"),
    [
        (lambda history: {9: float("nan")}, 500, "model_error"),
        (raising(CacheMemoryError("The cache ran out of memory.")), 503, "out_of_memory"),
        (raising(MemoryError()), 503, "out_of_memory"),
    ],
)
def test_a_failure_of_the_model_is_not_the_clients(toy_server, predict, status, code):
    server = toy_server(ToyModel(predict))
    reply = server.http.post("/v1/chat/completions", json=CHAT)
    error = reply.json()["error"]
    assert (reply.status_code, error["type"], error["param"], error["code"]) == (status, "server_error", None, code)
    assert server.events("/v1/chat/completions", **CHAT)[-1]["error"] == error
    assert server.events("/v1/responses", input="hi")[-1]["response"]["error"]["code"] == "server_error"


def test_a_broken_template_is_the_servers_failure(tiny, tmp_path):
    folder = edited_copy(tiny, tmp_path, "tokenizer_config.json", chat_template="{% if %}")
    with serving_engine(toy_engine([folder], ToyModel(None))) as server:
        reply = server.http.post("/v1/chat/completions", json=CHAT)
    assert reply.status_code == 500 and "template is broken" in reply.text


def test_a_field_is_named_for_an_error_in_mid_answer(server):
    fields = {"prompt": "hi", "logit_bias": [[token, False] for token in ids_of("tf")]}
    fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}
    reply = server.http.post("/v1/completions", json=fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "logit_bias")
    assert server.events("/v1/completions", **fields)[-1]["error"] == reply.json()["error"]


def test_a_prompt_that_fits_is_served_however_many_its_bytes(server):
    """The chat template drops earlier reasoning, so this large request makes a short prompt."""
    earlier = {"role": "assistant", "content": "a", "reasoning_content": "hm " * 100_000}
    assert server.http.post("/v1/chat/completions", json=CHAT | {"messages": [earlier]}).status_code == 200


def test_large_requests_are_prepared_one_at_a_time_and_a_small_one_at_once(toy_server, monkeypatch):
    server, released, entered = toy_server(ToyModel(lambda history: {9: 1.0})), threading.Event(), []

    def held_if_large(prompts, *arguments, real=server.engine.astream_batch, **options):
        if len(prompts[0]) > LARGE_BODY_BYTES:
            entered.append(released.is_set())
            released.wait(PATIENCE)
        return real(prompts, *arguments, **options)

    def post(prompt):
        return server.http.post("/v1/completions", json={"prompt": prompt}).status_code

    monkeypatch.setattr(server.engine, "astream_batch", held_if_large)
    with ThreadPoolExecutor(40) as clients:
        large = clients.map(post, ["x" * (LARGE_BODY_BYTES + 1)] * 40)
        try:
            wait_until(lambda: entered and server.metric("queue_length") == 40)
            assert (post("hi"), entered) == (200, [False])
        finally:
            released.set()
        assert set(large) == {400}
