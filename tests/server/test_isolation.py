"""What one client of a real server can learn of another's text, and of the server's files."""

import openai
import pytest

from forecheck import ModelError, pull
from forecheck.server.state.model_names import ModelName, model_names
from forecheck.server.state.served_model import ServedModel
from support.models import edited_copy
from support.servers import Server, serving, serving_engine

LONG = [{"role": "user", "content": "abc " * 40}]
# Each route's request body, and the path in its reply to the count of cached tokens.
ROUTES = {
    "/v1/chat/completions": ({"messages": LONG, "max_tokens": 1}, "usage.prompt_tokens_details.cached_tokens"),
    "/v1/completions": ({"prompt": "abc " * 40, "max_tokens": 1}, "timings.cache_n"),
    "/v1/responses": ({"input": LONG, "max_output_tokens": 1}, "usage.input_tokens_details.cached_tokens"),
    "/v1/messages": ({"messages": LONG, "max_tokens": 1}, "usage.cache_read_input_tokens"),
    "/completion": ({"prompt": "abc " * 40, "n_predict": 1}, "timings.cache_n"),
}
RETOLD = {"prompt": "hi", "seed": 1, "temperature": 2, "max_tokens": 200, "ignore_eos": True}


@pytest.fixture(scope="module")
def clients(tiny):
    """Clients with two API keys of one server, which drafts from earlier answers."""
    flags = "-m", tiny, "--draft", "none", "--threads", 1, "--shared-lookup", "--api-key", "second"
    with serving(*flags, api_key="first") as first, Server(first.url, "second") as second:
        yield first, second


def field(server, route, body, path):
    reply = server.http.post(route, json=body).raise_for_status().json()
    for step in path.split("."):
        reply = reply[step]
    return reply


@pytest.mark.parametrize("is_chat", [True, False])
def test_cached_tokens_do_not_give_away_a_digit(server, is_chat):
    def cached(pin):
        text = f"My PIN is {pin}"
        body = {"messages": [{"role": "user", "content": text}]} if is_chat else {"prompt": text}
        route = "/v1/chat/completions" if is_chat else "/v1/completions"
        return field(server, route, body | {"max_tokens": 1}, "timings.cache_n")

    cached("482913")
    assert {cached(f"{digit}00000") for digit in range(10)} == {0}
    assert cached("482913") > 10


def test_no_guess_comes_from_another_answer_unless_that_was_asked_for(roomy_server, clients):
    def accepted(server, **fields):
        return field(server, "/v1/completions", RETOLD | fields, "timings.draft_n_accepted")

    first, second = clients
    assert max(accepted(roomy_server), accepted(roomy_server)) < 10
    assert max(accepted(first), accepted(second), accepted(first, cache_salt="s")) < 10
    assert accepted(first) > 50


@pytest.mark.parametrize("route", ROUTES)
def test_each_key_and_each_salt_has_its_own_cache(clients, route):
    (body, path), (first, second) = ROUTES[route], clients
    callers = [(first, route), (second, route), (first, route + "2")]
    rounds = [[field(client, route, body | {"cache_salt": salt}, path) for client, salt in callers] for _ in range(2)]
    assert rounds[0] == [0, 0, 0]
    assert min(rounds[1]) > 150


def test_ollamas_routes_keep_keys_apart_too(clients):
    def cached(client):
        before = client.metric("cached_tokens_total")
        client.ollama.chat("any", [{"role": "user", "content": "ollama " * 30}], options={"num_predict": 1})
        return client.metric("cached_tokens_total") - before

    first, second = clients
    assert [cached(first), cached(second), cached(first) > 100] == [0, 0, True]


def test_a_bad_or_misspelt_salt_is_refused(server):
    for fields in [{"cache_salt": ""}, {"cache_salt": 7}, {"cachesalt": "s"}]:
        reply = server.http.post("/v1/completions", json={"prompt": "a"} | fields)
        assert (reply.status_code, "cache_salt" in reply.text) == (400, True)


def test_each_key_has_its_own_stored_responses(clients):
    first, second = (each.client.responses for each in clients)
    stored = first.create(model="any", input="hello", max_output_tokens=4)
    for attempt in [
        lambda: second.retrieve(stored.id),
        lambda: second.delete(stored.id),
        lambda: second.create(model="any", input="more", previous_response_id=stored.id),
        lambda: second.create(model="any", input=[{"type": "item_reference", "id": stored.output[0].id}]),
    ]:
        with pytest.raises(openai.APIStatusError, match="not found"):
            attempt()
    assert first.retrieve(stored.id).id == stored.id


def test_no_reply_holds_the_models_path(clients, tiny):
    http = clients[0].http
    gets = ["/v1/models", f"/v1/models/{tiny.name}", "/v1/models/other", "/metrics", "/props", "/api/tags", "/api/ps"]
    replies = [http.get(path) for path in gets]
    replies += [http.post(route, json=body) for route, (body, _) in ROUTES.items()]
    replies += [http.post("/api/generate", json={"prompt": "a", "options": {"num_predict": 1}})]
    assert all(tiny.name in reply.text for reply in replies)
    assert [
        reply.url.path for reply in [*replies, http.post("/api/show", json={})] if str(tiny.parent) in reply.text
    ] == []


def test_a_path_is_named_by_its_last_part_and_still_chooses_its_model(tiny, tmp_path):
    paths = [str(edited_copy(tiny, tmp_path / folder / "model")) for folder in "ab"]
    names = model_names([paths[0], "owner/repository:Q4_K_M", paths[1] + "/"], [])
    assert [name.shown for name in names] == ["model", "owner/repository:Q4_K_M", "model-2"]
    assert [name.matches(paths[0]) for name in names] == [True, False, False]


@pytest.mark.parametrize(
    ("fault", "told"),
    [("{} is too large.", "Cannot load b: b is too large."), ("Cannot read {}/../x y/z.", "the server's log says why")],
)
def test_nor_does_a_failure_to_load(tiny, fault, told, caplog):
    def load():
        raise ModelError(fault.format(tiny))

    with serving_engine([ServedModel(ModelName(name), pull(tiny, None), load) for name in "ab"]) as server:
        reply = server.http.post("/v1/completions", json={"model": "b", "prompt": "a"})
    assert (reply.status_code, told in reply.text, "/" in reply.text) == (503, True, False)
    assert fault.format(tiny) in caplog.text
