"""Two replicas on a local Ray instance, deployed by `serve run` and reached through Ray's proxy."""

import contextlib
import ipaddress
import re
from pathlib import Path

import httpx
import openai
import psutil
import pytest
from huggingface_hub import try_to_load_from_cache

from forecheck import OptionError
from forecheck.server import ray as ray_app
from forecheck.server.ray import Arguments, app
from support.local_ray import local_ray
from support.models import SMALL
from support.servers import wait_until

KEY = "sesame"
QUEUE = 8  # for each replica, and above the five that Ray allows by default
MESSAGES = [{"role": "user", "content": "Invent a proverb."}]
SEEDED = {"model": "any", "messages": MESSAGES, "seed": 7, "temperature": 1, "max_tokens": 8}
ENDLESS = {"messages": MESSAGES, "stream": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def ray():
    with local_ray(cpus=2) as instance:
        yield instance


@pytest.fixture(scope="module")
def deployment_log(ray, real_engine):
    # A real model is slow enough that an endless answer outlasts a test. From its folder, Ray needs no Hub.
    model = Path(try_to_load_from_cache(SMALL, "config.json")).parent
    arguments = [f"model={model}", "draft=none", "replicas=2", "cpus=1", f"max_queue={QUEUE}"]
    log = ray.serve_run("--route-prefix", "/llm", "forecheck.server.ray:app", *arguments, FORECHECK_API_KEY=KEY)
    assert "Application 'default' is ready" in log, log
    return log


@pytest.fixture
def http(ray, deployment_log):
    headers = {"Authorization": f"Bearer {KEY}"}
    with httpx.Client(base_url=f"{ray.url}/llm/", headers=headers, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture
def client(ray, deployment_log):
    with openai.OpenAI(base_url=f"{ray.url}/llm/v1", api_key=KEY, max_retries=0, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def seeded_text(real_engine):
    return real_engine.generate(MESSAGES, seed=7, temperature=1, max_tokens=8).text


def replicas(ray):
    found = []
    for process in ray.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] if "ServeReplica" in " ".join(process.cmdline()) else []
    return found


def metrics(http, *names):
    """These metrics, each summed over its labels, from whichever replica Ray chooses."""
    text = http.get("metrics").text
    assert all(f"# TYPE {name} " in text for name in names)
    return [sum(map(float, re.findall(rf"^{name}(?:{{.*}})? (\S+)", text, re.M))) for name in names]


def metric_of_replicas(http, name):
    """A metric's values, asked for often enough to hear from each replica."""
    return {value for _ in range(15) for value in metrics(http, name)}


def assert_work_stops(http):
    wait_until(lambda: metric_of_replicas(http, "forecheck_running") == {0})
    # The metric counts finished answers, so none has simply run to the end of its 8,192 tokens of context.
    assert max(metric_of_replicas(http, "forecheck_generated_tokens_total")) < 8000


def test_answers_equal_the_librarys_streamed_or_not(client, seeded_text):
    assert client.chat.completions.create(**SEEDED).choices[0].message.content == seeded_text
    chunks = client.chat.completions.create(**SEEDED, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == seeded_text


def test_the_key_and_the_errors_pass_the_proxy(client, http):
    with pytest.raises(openai.AuthenticationError) as refusal:
        client.with_options(api_key="wrong").models.list()
    assert refusal.value.code == "invalid_api_key"
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**SEEDED, top_p=2)
    assert refusal.value.param == "top_p"

    del http.headers["Authorization"]
    assert [http.get(path).status_code for path in ("health", "", "page/chat.js", "metrics")] == [200, 200, 200, 401]


def test_batches_fill_and_departed_clients_empty_them(http):
    streams = []

    def fill():
        response = http.send(http.build_request("POST", "v1/chat/completions", json=ENDLESS), stream=True)
        unfinished.callback(response.close)
        assert response.status_code in (200, 429)
        if response.status_code == 200:
            streams.append(response.iter_lines())
        return len(streams) == 2 * QUEUE

    with contextlib.ExitStack() as unfinished:
        wait_until(fill)
        assert all(any(line.startswith("data: {") for line in lines) for lines in streams)
        assert metric_of_replicas(http, "forecheck_running") == {QUEUE}
        refusal = http.post("v1/chat/completions", json=ENDLESS | {"max_tokens": 1})
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "queue_full")
        assert refusal.headers["Retry-After"]
    assert_work_stops(http)


def test_a_client_that_leaves_an_unstreamed_answer_stops_it(http):
    with pytest.raises(httpx.ReadTimeout):
        http.post("v1/chat/completions", json=ENDLESS | {"stream": False}, timeout=1)
    assert_work_stops(http)


def test_the_models_path_is_not_its_name(client):
    assert "/" not in client.models.list().data[0].id


def test_threads_match_the_reserved_cpus(deployment_log):
    assert re.findall(r"Loaded EngineInfo\(.*threads=(\d+)", deployment_log) == ["1", "1"]


def test_every_socket_is_on_loopback(ray, deployment_log):
    sockets = [connection for process in ray.processes() for connection in process.net_connections()]
    hosts = {end.ip.removeprefix("::ffff:") for each in sockets for end in (each.laddr, each.raddr) if end}
    assert hosts
    assert {host for host in hosts if not ipaddress.ip_address(host).is_loopback} == set()


def test_a_killed_replica_is_passed_over_and_replaced(ray, client, http, seeded_text):
    def newest_has_answered():
        assert client.chat.completions.create(**SEEDED).choices[0].message.content == seeded_text
        start, tokens = metrics(http, "process_start_time_seconds", "forecheck_generated_tokens_total")
        return start > latest_start and tokens

    victim, survivor = replicas(ray)
    latest_start = max(victim.create_time(), survivor.create_time()) + 0.5
    victim.kill()
    victim.wait(30)
    # Every request on the way must succeed, those before Ray has noticed the death too.
    wait_until(newest_has_answered)
    now = replicas(ray)
    assert len(now) == 2 and survivor in now and victim not in now


@pytest.mark.parametrize(
    ("change", "named"),
    [({"cpus": "0"}, "cpus"), ({"threads": "2"}, "threads"), ({"api_key": ""}, "API key")],
)
def test_bad_arguments_are_refused_before_anything_is_deployed(change, named):
    with pytest.raises((ValueError, OptionError), match=named):
        app(Arguments.model_validate({"model": "any", "cpus": "1"} | change))


def test_a_replica_refuses_to_be_open_unasked(monkeypatch):
    monkeypatch.delenv("FORECHECK_API_KEY", raising=False)
    monkeypatch.setattr(ray_app, "_proxy_host", lambda: "0.0.0.0")
    with pytest.raises(OptionError, match="allow_unauthenticated"):
        ray_app._Replica(Arguments(model="any", cpus=1)).__serve_build_asgi_app__()


def test_the_defaults_and_several_keys():
    arguments = Arguments(model="any", cpus=1, api_key="a,b c")
    assert (arguments.api_key, arguments.shared_lookup) == (["a,b", "c"], False)
