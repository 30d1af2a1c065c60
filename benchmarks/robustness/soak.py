"""Sends a server mixed requests, with bad ones and departures among them, and checks that it is none the worse.

It fails on a 5xx or any other wrong reply, on cache memory that is not given back, and on memory that grows.
"""

import argparse
import http.client
import json
import multiprocessing
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

import psutil

from forecheck import Engine
from forecheck.server import listening
from forecheck.server.access_control import AccessControl
from forecheck.server.app import create_app
from forecheck.server.state.catalog import NamedCatalog
from forecheck.server.state.model_names import ModelName
from forecheck.server.state.served_model import ServedModel

ROUNDS, WARM_ROUNDS = 10, 3
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
WORDS = ["the", "river", "def", "return", "Why", "blue", "42", "안녕", "🙂", "<|im_end|>", "\n", "list"]
SPOILED: list[dict[str, Any]] = [
    {"temperature": -1},
    {"temperature": float("nan")},
    {"stop": 7},
    {"n": 10**6},
    {"logit_bias": {"-1": 1}},
    {"mirostat": 2},
    {"tools": [{"type": "function"}]},
    {"messages": [{"role": "user", "content": "1 " * 2000}]},
    {"user": json.loads("[" * 150 + "]" * 150)},
]


def good_request(chance: random.Random) -> tuple[str, dict[str, Any]]:
    text = " ".join(chance.choices(WORDS, k=chance.randint(1, 12)))
    messages = [
        {"role": "system", "content": f"You are guide {chance.randrange(5)}."},
        {"role": "user", "content": text},
    ]
    schema = {"type": "object", "properties": {"size": {"type": "integer", "maximum": chance.randrange(1000)}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    kinds: list[tuple[str, dict[str, Any]]] = [
        (CHAT, {"messages": messages}),
        (CHAT, {"messages": messages, "n": 2, "logprobs": True, "top_logprobs": 3}),
        (CHAT, {"messages": messages, "prediction": {"type": "content", "content": text}, "stop": ["."]}),
        (CHAT, {"messages": messages, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}),
        (CHAT, {"messages": messages[1:], "tools": tools, "tool_choice": "required"}),
        (COMPLETIONS, {"prompt": [text, text[::-1]], "frequency_penalty": 0.5}),
        (COMPLETIONS, {"prompt": text, "echo": True, "logprobs": 1}),
        (RESPONSES, {"input": text, "accept": "rejection"}),
    ]
    route, fields = chance.choice(kinds)
    shared = {"max_tokens": chance.randint(1, 12), "speculation": chance.choice(["auto", "auto", "off", 3])}
    return route, fields | shared | {"stream": chance.random() < 0.5, "seed": chance.randrange(99)}


def visit(port: int, number: int) -> str:
    """How request `number` went. A fault begins with "FAULT"."""
    chance = random.Random(number)
    kind = chance.choices(["served", "refused", "left"], [7, 1.5, 1.5])[0]
    route, fields = good_request(chance)
    if kind == "refused":
        route, fields = CHAT, {"messages": [{"role": "user", "content": "hi"}]} | chance.choice(SPOILED)
    elif kind == "left":
        fields |= {"max_tokens": 200, "ignore_eos": True}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request("POST", route, json.dumps(fields))
        if kind == "left":
            if fields["stream"] and chance.random() < 0.5:
                with connection.getresponse() as reply:
                    reply.read(chance.randint(1, 1500))
            else:
                time.sleep(chance.expovariate(10))
            return kind
        reply = connection.getresponse()
        body = reply.read()
    # Only a reply that reached its end has timings.
    status, sign = (400, b'"invalid_request_error"') if kind == "refused" else (200, b'"timings"')
    return (
        kind if reply.status == status and sign in body else f"FAULT: request {number}: {reply.status} {body[-200:]!r}"
    )


def drive(port: int, numbers: range, clients: int) -> Counter[str]:
    with ThreadPoolExecutor(clients) as pool:
        return Counter(pool.map(partial(visit, port), numbers))


def server_errors(port: int) -> list[str]:
    """By the server's own count, which covers the clients that left."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", "/metrics")
        lines = connection.getresponse().read().decode().splitlines()
    return [line for line in lines if "_total{" in line and ('status="5' in line or 'ending="error"' in line)]


def becomes_idle(engine: Engine) -> bool:
    for _ in range(600):
        if not (engine.status.running or engine.status.waiting):
            return True
        time.sleep(0.05)
    return False


def soak(engine: Engine, port: int, arguments: argparse.Namespace) -> list[str]:
    """The faults that it finds. The clients have a process of their own, so that the memory here is the server's."""
    probe = partial(engine.generate, "The river", seed=1, max_tokens=16, logprobs=1)
    expected, outcomes, sizes = probe().logprobs, Counter[str](), []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:
        for turn in range(ROUNDS):
            numbers = range(turn, arguments.requests, ROUNDS)
            outcomes += clients.submit(drive, port, numbers, arguments.clients).result()
            if not becomes_idle(engine):
                return ["FAULT: work goes on with no client"]
            sizes.append(psutil.Process().memory_info().rss / 1e6)
            cache = engine.status.cache_bytes / 1e6
            print(f"{outcomes.total():5} requests: {sizes[-1]:.0f} MB resident, {cache:.0f} MB of cache", flush=True)
    faults = [outcome for outcome in outcomes if outcome.startswith("FAULT")]
    faults += [f"FAULT: {line}" for line in server_errors(port)]
    if probe().logprobs != expected:
        faults.append("FAULT: a seeded answer has changed")
    engine.clear_cache()
    if engine.status.cache_bytes:
        faults.append(f"FAULT: {engine.status.cache_bytes} bytes of cache leaked")
    if (growth := min(sizes[-2:]) - max(sizes[:WARM_ROUNDS])) > arguments.growth_mb:
        faults.append(f"FAULT: memory grew by {growth:.0f} MB")
    counts = ", ".join(f"{outcomes[kind]} {kind}" for kind in ("served", "refused", "left"))
    print(f"{counts}, {engine.status.preemptions} preemptions, growth after warming {growth:+.1f} MB")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft", help="by default, lookup alone")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--cache-gb", type=float, default=0.03, help="small, so that texts are evicted all the time")
    parser.add_argument("--growth-mb", type=float, default=15, help="allowed after the first rounds")
    arguments = parser.parse_args()

    engine = Engine(arguments.model, arguments.draft, context=512, cache_gb=arguments.cache_gb)
    server = listening.server_for(
        create_app(NamedCatalog([ServedModel.from_engine(engine, ModelName("soaked"))]), AccessControl())
    )
    with listening.listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        faults = soak(engine, listener.getsockname()[1], arguments)
        server.should_exit = True
        thread.join(60)
    print("\n".join(faults) or "No fault.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
