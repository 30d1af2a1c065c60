"""Clients that leave, stall, crowd in or fail. The test decides when each pass of a toy model may run."""

import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from forecheck.server import limits, listening
from forecheck.server.output.logprobs import TokenFormatter
from forecheck.server.pipeline import runner
from support.apis import HELLO
from support.scripts import ToyModel
from support.servers import PATIENCE, spy_on_tokenising, wait_until

COMPLETIONS = "/v1/completions"
POISON = 9


class GatedModel(ToyModel):
    """Writes one token for ever. Pass number `hold` waits until the gate opens."""

    def __init__(self, hold):
        super().__init__(lambda history: {70: 1.0})
        self.hold, self.is_holding, self.gate, self.seen = hold, threading.Event(), threading.Event(), set()

    def run(self, rows):
        if len(self.passes) == self.hold:
            self.is_holding.set()
            assert self.gate.wait(PATIENCE)
        self.seen |= {row[0] for row in rows}
        return super().run(rows)


def long_request(prompt, **fields):
    return {"prompt": prompt, "max_tokens": 100, "speculation": "off", **fields}


def is_idle(server):
    return server.engine.status.running == server.engine.status.waiting == server.metric("queue_length") == 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("prompt", "hold"), [([5] * 400, 1), ([5], 10)], ids=["prefill", "decoding"])
def test_work_stops_within_one_pass_of_a_clients_leaving(toy_server, prompt, hold, stream):
    server = toy_server(model := GatedModel(hold))
    with server.connect(COMPLETIONS, long_request(prompt, stream=stream)):
        assert model.is_holding.wait(PATIENCE)
    wait_until(lambda: server.metric("requests_total", status="499") == 1)
    model.gate.set()
    wait_until(lambda: is_idle(server))
    assert len(model.passes) == hold + 1
    assert server.metric("answers_total", ending="cancelled") == 1
    server.engine.clear_cache()
    assert server.metric("cache_bytes") == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_the_queue_costs_nothing(toy_server, stream):
    server = toy_server(model := GatedModel(hold=3))
    with ThreadPoolExecutor() as pool:
        crowds = [pool.submit(server.http.post, COMPLETIONS, json=long_request([5], n=16, max_tokens=8)) for _ in "12"]
        assert model.is_holding.wait(PATIENCE)
        wait_until(lambda: server.metric("queue_length") == 32)
        with server.connect(COMPLETIONS, long_request([6], stream=stream)):
            wait_until(lambda: server.metric("queue_length") == 33)
        wait_until(lambda: server.metric("queue_length") == 32)
        model.gate.set()
        assert [crowd.result().json()["usage"]["completion_tokens"] for crowd in crowds] == [16 * 8] * 2
    wait_until(lambda: is_idle(server))
    assert 6 not in model.seen


def test_many_choices_leave_room_for_other_clients(toy_server):
    server = toy_server(GatedModel(hold=None))
    with server.connect(COMPLETIONS, long_request([5], n=128, max_tokens=500)):
        wait_until(lambda: server.metric("running") >= 16)
        assert server.http.post(COMPLETIONS, json=long_request([6], max_tokens=1)).status_code == 200
        assert server.metric("generated_tokens_total") == 1


def test_a_client_that_leaves_while_it_is_tokenised_costs_nothing_more(toy_server, monkeypatch):
    server, opened, gate = toy_server(GatedModel(hold=None)), [], threading.Event()

    def hold(prompt):
        opened.append(prompt)
        assert gate.wait(PATIENCE)

    spy_on_tokenising(server.engine, monkeypatch, hold)
    with server.connect(COMPLETIONS, long_request([6], n=128)):
        wait_until(lambda: opened)
    wait_until(lambda: server.metric("requests_total", status="499") == 1)
    gate.set()
    assert server.http.post(COMPLETIONS, json={"prompt": [5]}).status_code == 200
    assert (opened, server.metric("answers_total")) == ([[6], [5]], 1)


def test_formatting_one_streams_logprobs_holds_up_nobody_else(toy_server, monkeypatch):
    is_formatting, gate, entries = threading.Event(), threading.Event(), TokenFormatter.entries

    def slowly(formatter, chunks):
        is_formatting.set()
        assert gate.wait(PATIENCE)
        return entries(formatter, chunks)

    monkeypatch.setattr(TokenFormatter, "entries", slowly)
    server = toy_server(GatedModel(hold=None))
    with server.connect("/v1/chat/completions", {"messages": HELLO, "top_logprobs": 100, "stream": True}):
        assert is_formatting.wait(PATIENCE)
        assert server.http.get("/health", timeout=PATIENCE / 2).status_code == 200
        gate.set()


@pytest.mark.parametrize("sent", [b"", b"POST /v1/comp", b"GET /health HTTP/1.1\r\nHost: x\r\n\r\nPOST /v1/comp"])
def test_a_connection_that_sends_no_whole_request_is_closed(toy_server, monkeypatch, sent):
    monkeypatch.setattr(listening, "_IDLE_SECONDS", 0.3)
    server = toy_server(model := GatedModel(hold=0))
    with server.connect(COMPLETIONS, {"prompt": [5]}) as waiting:
        assert model.is_holding.wait(PATIENCE)
        with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as connection:
            connection.sendall(sent)
            assert connection.makefile("rb").read().count(b"HTTP/1.1") == sent.count(b"HTTP/1.1")
        model.gate.set()
        assert waiting.recv(99).startswith(b"HTTP/1.1 200")


def test_an_offer_of_http_2_is_declined_quietly(toy_server, caplog):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    server = toy_server(GatedModel(hold=None))
    assert [server.http.post(COMPLETIONS, json={"prompt": [5]}, headers=headers).status_code for _ in "12"] == [200] * 2
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_long_prefill_leaves_the_stream_open_and_the_server_answering(toy_server, monkeypatch):
    monkeypatch.setattr(runner, "KEEP_ALIVE_SECONDS", 0.01)
    server = toy_server(model := GatedModel(hold=0), name="toy")
    fields = {"messages": HELLO, "max_tokens": 2, "stream": True}
    with server.http.stream("POST", "/v1/chat/completions", json=fields) as stream:
        lines = filter(None, stream.iter_lines())
        assert model.is_holding.wait(PATIENCE)
        assert [next(lines) for _ in range(5)] == [": keep-alive"] * 5
        assert server.http.get("/health").json() == {"status": "ok"}
        assert [entry.id for entry in server.client.models.list()] == ["toy"]
        assert server.metric("running") == 1
        model.gate.set()
        assert list(lines)[-1] == "data: [DONE]"


def test_a_full_queue_says_when_to_come_back(toy_server):
    server = toy_server(model := GatedModel(hold=0), max_queue=3)

    def ask(n):
        return server.client.completions.create(model="any", prompt=[5], max_tokens=2, n=n)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(ask, 2)
        assert model.is_holding.wait(PATIENCE)
        with pytest.raises(openai.RateLimitError) as caught:
            ask(2)
        assert (caught.value.code, caught.value.response.headers["retry-after"]) == ("queue_full", "1")
        last = pool.submit(ask, 1)
        wait_until(lambda: server.metric("queue_length") == 3)
        model.gate.set()
        assert (len(first.result().choices), len(last.result().choices)) == (2, 1)
    assert len(ask(5).choices) == 5


def test_a_reader_that_stalls_loses_its_place(toy_server, monkeypatch):
    server = toy_server(model := GatedModel(hold=300), max_queue=1)
    server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.5)
    # The gate keeps the answers from ending, so only the stall can free their places.
    fields = {"messages": HELLO, "n": 2, "top_logprobs": 100, "speculation": "off", "stream": True}
    with server.connect("/v1/chat/completions", fields):
        wait_until(lambda: server.metric("answers_total", ending="cancelled") == 2)
        model.gate.set()
        wait_until(lambda: is_idle(server))
        assert server.http.post(COMPLETIONS, json={"prompt": [5]}).status_code == 200


def test_a_sender_that_stalls_or_leaves(toy_server, monkeypatch, caplog):
    server = toy_server(GatedModel(hold=None))
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.2)
    half = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{"
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as connection:
        connection.sendall(half)
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 408")
    monkeypatch.undo()
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as connection:
        connection.sendall(half)
    wait_until(lambda: server.metric("requests_total", status="499") == 1)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_failure_in_a_pass_harms_no_other_client_and_logs_no_prompt(toy_server, caplog):
    def predict(history):
        if history[-3:] == (POISON, POISON, POISON):
            raise RuntimeError(f"Cannot read {history}.")
        return {POISON if POISON in history else 70: 1.0}

    server = toy_server(ToyModel(predict))
    create, poisoned = server.client.chat.completions.create, server.engine.decode([POISON])
    doomed = [{"role": "user", "content": poisoned}]
    with ThreadPoolExecutor() as pool:
        healthy = pool.submit(create, model="any", messages=HELLO, max_tokens=400, extra_body={"speculation": "off"})
        with pytest.raises(openai.InternalServerError, match="RuntimeError"):
            create(model="any", messages=doomed, n=2)
        with pytest.raises(openai.APIError, match="RuntimeError"):
            list(create(model="any", messages=doomed, stream=True))
        *_, error, last = server.events("/v1/responses", model="any", input=poisoned)
        assert (error["type"], last["type"]) == ("error", "response.failed")
        assert last["response"]["error"]["code"] == "server_error"
        assert healthy.result().usage.completion_tokens == 400
    wait_until(lambda: is_idle(server))
    assert server.metric("answers_total", ending="error") == 4
    assert "in predict" in caplog.text
    assert f"{POISON}, {POISON}" not in caplog.text
