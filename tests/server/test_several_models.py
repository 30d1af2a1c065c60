"""Several models. The amount of free memory is scripted, and the rest is real."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import ollama
import openai
import pytest

import forecheck
from forecheck import Engine, ModelError
from forecheck.server.state.model_names import ModelName
from forecheck.server.state.model_pool import ModelPool
from forecheck.server.state.served_model import ServedModel
from support.apis import HELLO
from support.commands import forecheck as run
from support.models import edited_copy
from support.servers import serving, serving_engine, wait_until

GREEDY = {"temperature": 0, "max_tokens": 12}


def answer(server, model):
    return server.client.chat.completions.create(model=model, messages=HELLO, **GREEDY).choices[0].message.content


def loaded(server):
    return [each.model for each in server.ollama.ps().models]


@pytest.fixture(scope="module")
def texts(tiny, sibling):
    found = [Engine(folder, None).generate(HELLO, **GREEDY).text for folder in (tiny, sibling)]
    assert found[0] != found[1]
    return found


@pytest.fixture(scope="module")
def two_models(tiny, sibling):
    with serving("-m", tiny, "-m", sibling, "--name", "org/A", "--name", "b", "--threads", 1) as server:
        yield server


def test_each_loads_when_it_is_first_asked_to_write(two_models, texts):
    assert [(each.id, each.max_model_len) for each in two_models.client.models.list()] == [("org/A", 512), ("b", 512)]
    assert [each.model for each in two_models.ollama.list().models] == ["org/A", "b"]
    assert two_models.ollama.show("b").details.family == "llama"
    assert two_models.http.get("/props", params={"model": "b"}).json()["model_alias"] == "b"
    assert loaded(two_models) == ["org/A"]
    assert [answer(two_models, name) for name in ("org/A", "b", "ORG/a:latest")] == [*texts, texts[0]]
    reply = two_models.anthropic.messages.create(
        model="b", messages=HELLO, max_tokens=12, extra_body={"temperature": 0}
    )
    assert (reply.model, reply.content[0].text) == ("b", texts[1])
    assert two_models.http.post("/completion", json={"prompt": "a", "n_predict": 1}).json()["model"] == "org/A"

    passes = two_models.metric("passes_total")
    for _ in range(2):
        assert two_models.ollama.generate("b", keep_alive=0).done_reason == "unload"
        assert (loaded(two_models), two_models.metric("model_loaded", model="b")) == (["org/A"], 0)
    assert two_models.metric("passes_total") == passes
    assert "Unloaded b" in two_models.log()


def test_any_other_name_is_a_404_even_if_it_is_a_model_on_this_machine(two_models, tiny, tiny_of):
    for name in ["c", str(tiny), str(tiny_of("qwen2"))]:
        with pytest.raises(openai.NotFoundError, match="has 'org/A', 'b'") as caught:
            answer(two_models, name)
        assert caught.value.code == "model_not_found"
    with pytest.raises(anthropic.NotFoundError):
        two_models.anthropic.messages.create(model="c", messages=HELLO, max_tokens=1)
    with pytest.raises(ollama.ResponseError, match="404"):
        two_models.ollama.chat("c", HELLO)
    assert two_models.http.post("/v1/completions", json={"model": ["b"], "prompt": "a"}).status_code == 404
    assert two_models.http.get("/v1/models/c").status_code == 404


def test_a_stored_response_goes_on_with_another_model(two_models):
    first = two_models.client.responses.create(model="org/A", input="hello", max_output_tokens=4)
    second = two_models.client.responses.create(
        model="b", input="more", previous_response_id=first.id, max_output_tokens=4
    )
    assert second.usage.input_tokens > first.usage.input_tokens


def test_faults_show_at_the_start(tiny, sibling):
    assert "no folder" in run("serve", "--port", 0, "-m", tiny, "-m", "/absent", status=2)[1]
    assert "Two models are called" in run("serve", "--port", 0, "-m", tiny, "-m", tiny, status=2)[1]
    assert "one --name for each" in run("serve", "--port", 0, "-m", tiny, "-m", sibling, "--name", "a", status=2)[1]


@pytest.fixture
def low_memory(tiny, sibling, tmp_path, monkeypatch):
    """Starts a server of models a, b and c, with memory for `room` of them. `before_load` may delay or fail a load."""
    long = edited_copy(tiny, tmp_path, max_position_embeddings=200_000)
    with contextlib.ExitStack() as stack:

        def start(room, before_load=lambda name: None):
            def served(name, folder):
                def load():
                    before_load(name)
                    loads.append(name)
                    return Engine(folder, None, threads=1)

                return ServedModel(ModelName(name), forecheck.pull(folder, None), load)

            loads, given = [], [served("a", long), served("b", sibling), served("c", tiny)]
            monkeypatch.setattr(
                ModelPool, "_spare_memory", lambda _: 1e12 * (room - sum(bool(s.loaded) for s in given))
            )
            server = stack.enter_context(serving_engine(given))
            server.loads = loads
            return server

        yield start


def test_the_least_recently_used_makes_room(low_memory):
    server = low_memory(2)
    for name, kept in [("a", "a"), ("b", "ab"), ("a", "ab"), ("c", "ac"), ("b", "bc")]:
        answer(server, name)
        assert loaded(server) == list(kept)


def test_an_idle_model_goes_before_a_busy_one(low_memory):
    server = low_memory(2)
    with server.connect("/v1/completions", {"model": "a", "prompt": "a", "ignore_eos": True, "max_tokens": 190_000}):
        wait_until(lambda: server.metric("running"))
        answer(server, "b")
        answer(server, "c")
        assert (loaded(server), server.metric("running")) == (["a", "c"], 1)


def test_a_request_in_flight_is_waited_for_and_cannot_starve_the_next(low_memory, texts):
    server = low_memory(1)
    endless = {"model": "a", "messages": HELLO, "stream": True, "extra_body": {"ignore_eos": True}}
    with ThreadPoolExecutor(4) as threads:
        with server.client.chat.completions.create(**endless) as stream:
            asked = []
            for name in "babb":
                asked.append(threads.submit(answer, server, name))
                wait_until(lambda: server.metric("queue_length") == len(asked) + 1)
                written = server.metric("passes_total")
                wait_until(lambda: next(stream) and server.metric("passes_total") > written + 20)  # noqa: B023
            assert not any(each.done() for each in asked)
        assert [each.result() for each in asked] == [texts[1], texts[0], texts[1], texts[1]]
    assert server.loads == ["a", "b", "a"]


def test_a_client_that_leaves_during_a_load_harms_nobody(low_memory, texts):
    begun, release = threading.Event(), threading.Event()
    server = low_memory(1, lambda name: (begun.set(), release.wait(60)))
    with server.connect("/v1/completions", {"model": "b", "prompt": "a"}):
        assert begun.wait(60)
        assert server.http.get("/v1/models").status_code == 200
    wait_until(lambda: server.metric("requests_total", status="499"))
    release.set()
    assert (answer(server, "c"), loaded(server), server.loads) == (texts[0], ["c"], ["b", "c"])


def test_a_failed_load_is_a_503_and_is_tried_again(low_memory, texts):
    faults = [ModelError("It has gone.")]

    def fail_once(name):
        if faults:
            raise faults.pop()

    server = low_memory(1, fail_once)
    with pytest.raises(openai.InternalServerError, match=r"503.*Cannot load b: It has gone"):
        answer(server, "b")
    assert answer(server, "b") == texts[1]


def test_flags_are_defaults_on_every_api(tiny, engine):
    flags = ["--temp", 1.5, "--top-k", 9, "--seed", 3, "--max-tokens", 20, "--ignore-eos"]
    options = {"temperature": 1.5, "top_k": 9, "seed": 3, "max_tokens": 20, "ignore_eos": True}
    template = tiny.parent / "mood.jinja"
    template.write_text("{{ mood }}{{ size }}{% for m in messages %}{{ m.content }}{% endfor %}")
    variables = ["--chat-template", template, "--template-option", "mood=glad", "--template-option", "size=1"]
    with serving("-m", tiny, *flags, *variables) as server:
        prompt = server.http.post("/apply-template", json={"messages": HELLO, "chat_template_kwargs": {"size": 2}})
        assert prompt.json()["prompt"] == "glad2hello"
        expected = engine.generate(engine.encode("glad1hello", add_special_tokens=False), **options).text
        assert server.client.chat.completions.create(model="x", messages=HELLO).choices[0].message.content == expected
        assert server.ollama.chat("x", HELLO).message.content == expected
        assert server.client.responses.create(model="x", input="hello").output_text == expected
        assert server.anthropic.messages.create(model="x", messages=HELLO, max_tokens=20).content[0].text == expected
        reply = server.client.completions.create(model="x", prompt="a", temperature=0)
        assert reply.choices[0].text == engine.generate("a", **options | {"temperature": 0}).text
        assert reply.usage.completion_tokens == 20
        assert server.http.get("/props").json()["default_generation_settings"]["params"]["top_k"] == 9
    assert "top_p" in run("serve", "--port", 0, "-m", tiny, "--top-p", 2, status=2)[1]


def test_a_request_can_turn_a_default_off(tiny, engine):
    whole = engine.generate(HELLO, temperature=0, ignore_eos=True).text
    stop = next(each for each in whole if each.isalnum())
    with serving("-m", tiny, "--temp", 0, "--seed", 3, "--max-tokens", 200, "--ignore-eos", "--stop", stop) as server:

        def chat(**fields):
            reply = server.http.post("/v1/chat/completions", json={"messages": HELLO, **fields}).json()
            return reply["choices"][0]["message"]["content"]

        assert chat(stop=None, max_tokens=None) == (stopped := whole.partition(stop)[0])
        blocks = server.anthropic.messages.create(model="x", messages=HELLO, max_tokens=200).content
        assert "".join(block.text for block in blocks) == stopped
        assert chat(stop=[], max_tokens=-1) == whole
        assert server.ollama.chat("x", HELLO, options={"stop": [], "num_predict": -1}).message.content == whole
        assert len({chat(stop=[], temperature=2, seed=seed) for seed in (None, None, -1, -1)}) == 3


def test_room_is_made_for_all_of_a_context_that_was_asked_for(tiny, tmp_path):
    long = edited_copy(tiny, tmp_path, max_position_embeddings=200_000)
    usual, same, longer = (forecheck.pull(long, None, context=each).memory_bytes for each in (None, 32768, 200_000))
    assert usual == same < longer


def test_the_log_has_figures_and_no_text(tiny, tmp_path):
    log, secret = tmp_path / "requests.log", "swordfish"
    with serving("-m", tiny, "--name", "owl", "--log", log) as server:
        reply = server.client.completions.create(model=secret, prompt=secret, n=2, extra_body={"ignore_eos": True})
        server.http.post(f"/v1/completions?{secret}", json={"prompt": "a", "top_p": secret})
        server.http.request(secret.upper(), f"/{secret}")
        wait_until(lambda: log.read_text().count("\n") == 4)
        log.rename(old := tmp_path / "rotated")
        server.http.get("/health")
        wait_until(lambda: log.exists() and log.read_text())
    assert secret not in old.read_text().lower()
    _, good, bad, unknown = map(json.loads, old.read_text().splitlines())
    wanted = {"route": "/v1/completions", "status": 200, "model": "owl", "finish_reason": "length"}
    wanted |= {"prompt_tokens": reply.usage.prompt_tokens, "generated_tokens": 32}
    assert {name: good[name] for name in wanted} == wanted
    assert 0 < good["first_token_seconds"] <= good["seconds"]
    assert (bad["status"], unknown["method"], unknown["route"]) == (400, "other", "other")
    assert [line.get("error") for line in (good, bad, unknown)] == [None, "invalid_value", "unknown_url"]
    assert "cannot write" in run("serve", "-m", tiny, "--log", tmp_path, status=2)[1]
