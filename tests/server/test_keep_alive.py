"""Idle unloading, and Ollama's `keep_alive`."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import ollama
import pytest

import forecheck
from forecheck import Engine, OptionError
from forecheck.server.state.keep_alive import keep_alive_seconds
from forecheck.server.state.model_names import ModelName
from forecheck.server.state.served_model import ServedModel
from support.models import edited_copy
from support.servers import serving, serving_engine, wait_until

SHORT = {"num_predict": 1}


def served(folder, before_load=lambda: None, **arguments):
    def load():
        before_load()
        return Engine(folder, None, threads=1)

    return [ServedModel(ModelName("m"), forecheck.pull(folder, None), load, **arguments)]


def test_durations_are_read_as_ollama_reads_them():
    read = {300: 300, 0.5: 0.5, "0": 0, "-0s": 0, "5m": 300, "1h30m": 5400, "+1.5h": 5400, "250ms": 0.25, None: None}
    read |= dict.fromkeys([-1, "-1", "-1s", "-5m", 1e300, 10**400], math.inf)
    assert {given: keep_alive_seconds(given) for given in read} == read
    for given in ["soon", "5 m", "1d", "m", "1h5", True, [5], "1" * 999 + "x"]:
        with pytest.raises(OptionError, match="keep_alive must be"):
            keep_alive_seconds(given)


def test_expires_at_follows_the_latest_keep_alive(tiny):
    with serving_engine(served(tiny, keep_alive=1000)) as server:
        for given, seconds in [(None, 1000), ("1h", 3600), (None, 3600), (500, 500), (0, None), (None, 1000)]:
            before = time.time()
            assert server.ollama.generate("m", "hi", options=SHORT, keep_alive=given).done_reason == "length"
            expiries = [each.expires_at.timestamp() for each in server.ollama.ps().models]
            assert len(expiries) == bool(seconds)
            assert all(before <= expiry - seconds <= time.time() for expiry in expiries)
        with pytest.raises(ollama.ResponseError, match=r"keep_alive must be.*400"):
            server.ollama.generate("m", keep_alive="soon")
        assert server.ollama.chat("m", keep_alive=-1).done_reason == "load"
        assert server.ollama.ps().models[0].expires_at.year == 2318


def test_a_busy_model_goes_only_once_its_requests_end(tiny, tmp_path):
    with serving_engine(served(edited_copy(tiny, tmp_path, max_position_embeddings=200_000))) as server:
        with server.connect("/v1/completions", {"prompt": "a", "ignore_eos": True, "max_tokens": 190_000}):
            wait_until(lambda: server.metric("running"))
            assert server.ollama.generate("m", keep_alive=0).done_reason == "unload"
            passes = server.metric("passes_total")
            wait_until(lambda: server.metric("passes_total") > passes)
        wait_until(lambda: not server.ollama.ps().models)


def test_a_model_goes_that_was_stopped_or_abandoned_while_it_loaded(tiny):
    begun, release = threading.Event(), threading.Event()
    models = served(tiny, lambda: (begun.set(), release.wait(60)))
    with serving_engine(models) as server, ThreadPoolExecutor(2) as threads:
        answer = threads.submit(server.ollama.generate, "m", "hi", options=SHORT)
        assert begun.wait(60)
        stop = threads.submit(server.ollama.generate, "m", keep_alive=0)
        wait_until(lambda: server.metric("queue_length") == 2)
        release.set()
        assert (answer.result().done, stop.result().done_reason, server.ollama.ps().models) == (True, "unload", [])

        begun.clear(), release.clear()
        models[0].keep_alive = 0.01
        with server.connect("/v1/completions", {"prompt": "a"}):
            assert begun.wait(60)
        wait_until(lambda: server.metric("requests_total", status="499"))
        unloaded, detach = threading.Event(), models[0].detach
        models[0].detach = lambda: (unloaded.set(), detach())[1]
        release.set()
        assert unloaded.wait(60)


def test_an_engine_that_cannot_be_loaded_again_stays_and_says_so(engine):
    with serving_engine(engine) as server:
        assert server.ollama.generate("m", keep_alive=0).done_reason == "load"
        assert server.ollama.ps().models[0].expires_at.year == 2318


def test_the_flag_unloads_a_named_model_which_keeps_its_own_context(tiny):
    with serving("-m", tiny, "--keep-alive", "50ms", "--context", 9999, "--threads", 1) as server:
        wait_until(lambda: "Unloaded" in server.log())
        assert server.ollama.generate("any", "hi", options=SHORT, keep_alive="1h").eval_count == 1
        assert server.ollama.ps().models[0].context_length == 512
        assert "its own limit of 512" in server.log()
