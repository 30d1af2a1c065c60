"""One client of `forecheck serve` beside the library, and several beside llama-server. All read --model, a GGUF file.

Every measured run has a new server process, warmed up on another prompt, so no cache or history carries over.
Answers are greedy and streamed, and all times are the client's.
"""

import argparse
import json
import shlex
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks.common import contest, loopback, peer
from forecheck import Engine

# Without the chat template, so that it shares no prefix with a measured prompt.
WARM_UP = "Three rivers of Europe, and the seas that they reach:"
WARM_UP_TOKENS = 16


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    sent: float
    arrivals: list[float]  # of each piece of the stream


Client = Callable[[list[int], int], Reply]  # from a prompt and the most tokens to write
Contestant = Callable[[], AbstractContextManager[Client]]  # starts cold
Round = list[Reply]


def main() -> None:
    parser = contest.common_arguments(__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="the folder of llama-server")
    parser.add_argument("--peer", action="append", default=[], help="flags for one more llama-server; may be repeated")
    parser.add_argument("--clients", type=int, default=4, help="and as many slots in llama-server")
    parser.add_argument("--requests", type=int, default=1, help="for each of those clients, in a measured run")
    parser.add_argument("--only", choices=["one", "several"], help="measure only one client, or only several")
    arguments = parser.parse_args()
    if not Path(arguments.model).is_file():
        parser.error("--model must be a GGUF file")
    engine, prompts = contest.load(arguments)
    # Edits would flatter the total.
    ordinary = [prompt.tokens for task, prompt in prompts if task != contest.EDITS]
    rounds = len(ordinary) // (arguments.clients * arguments.requests)
    if not rounds and arguments.only != "one":
        parser.error(f"{len(ordinary)} prompts are too few for these --clients and --requests")
    if arguments.only != "several":
        compare_one_client(arguments, engine, prompts)
    if arguments.only != "one":
        compare_several_clients(arguments, engine, [ordinary[start::rounds] for start in range(rounds)])


def compare_one_client(arguments: argparse.Namespace, engine: Engine, prompts: contest.Prompts) -> None:
    contestants: dict[str, Contestant] = {"Library": partial(library, engine), "Server": our_server(arguments, "auto")}
    results = compete(contestants, [[prompt.tokens] for _, prompt in prompts], 1, arguments.max_tokens, engine)

    is_edit = [task == contest.EDITS for task, _ in prompts]
    for group, wanted in [("One client", False), ("One client, edits", True)]:
        chosen = {name: [run for i, run in enumerate(own) if is_edit[i] == wanted] for name, own in results.items()}
        if chosen["Library"]:
            print_speeds(group, "Decoding, tokens/s", decode_speed, chosen, ["Library"])
    print_equality("Server", "Library", results)


def compare_several_clients(arguments: argparse.Namespace, engine: Engine, rounds: list[list[list[int]]]) -> None:
    peers = {"llama.cpp": ""} | {f"llama.cpp {number}": flags for number, flags in enumerate(arguments.peer, 1)}
    contestants: dict[str, Contestant] = {}
    print()
    for name, flags in peers.items():
        print(f"{name}: {flags or 'no speculation'}")
        command = peer.server_command(
            arguments.programs, arguments.model, arguments.threads, arguments.clients, shlex.split(flags)
        )
        contestants[name] = partial(server, command, peer.GREEDY_AND_COLD)
    contestants |= {f"Forecheck {speculation}": our_server(arguments, speculation) for speculation in ("off", "auto")}
    results = compete(contestants, rounds, arguments.clients, arguments.max_tokens, engine)

    baselines = [max(peers, key=lambda name: throughput(results[name])), "Forecheck off"]
    print_speeds(f"{arguments.clients} clients", "Tokens/s of wall time", throughput, results, baselines)
    print_equality("Forecheck auto", "Forecheck off", results)


def our_server(arguments: argparse.Namespace, speculation: str) -> Contestant:
    command = [sys.executable, "-m", "forecheck", "serve", "--model", arguments.model, "--draft", arguments.draft]
    command += ["--backend", "native", "--threads", arguments.threads]
    command += ["--weights", arguments.weights] if arguments.weights else []
    return partial(server, command, {"temperature": 0, "speculation": speculation})


@contextmanager
def library(engine: Engine) -> Iterator[Client]:
    def ask(prompt: list[int], max_tokens: int) -> Reply:
        sent, text, arrivals = time.perf_counter(), "", []
        for chunk in engine.stream(prompt, temperature=0, max_tokens=max_tokens):
            arrivals.append(time.perf_counter())
            text += chunk.text
        return Reply(text, len(arrivals), sent, arrivals)

    engine.clear_cache()
    yield ask


@contextmanager
def server(command: Sequence[object], fields: Mapping[str, object]) -> Iterator[Client]:
    def ask(prompt: list[int], max_tokens: int) -> Reply:
        body = {"prompt": prompt, "max_tokens": max_tokens, "stream": True, "stream_options": {"include_usage": True}}
        sent, text, arrivals = time.perf_counter(), "", []
        with loopback.request(f"{address}/v1/completions", {**body, **fields}) as response:
            for event in (json.loads(line.removeprefix(b"data:")) for line in response if line.startswith(b"data: {")):
                if "error" in event:
                    raise SystemExit(f"A request failed: {event['error']}")
                for choice in event["choices"]:
                    arrivals.append(time.perf_counter())
                    text += choice["text"]
        return Reply(text, event["usage"]["completion_tokens"], sent, arrivals)

    with loopback.server(command) as address:
        yield ask


def compete(
    contestants: Mapping[str, Contestant], rounds: list[list[list[int]]], clients: int, max_tokens: int, engine: Engine
) -> dict[str, list[Round]]:
    """Each client takes the round's next prompt as soon as it has its answer."""
    names = list(contestants)
    results: dict[str, list[Round]] = {name: [] for name in names}
    for index, prompts in enumerate(rounds):
        print(f"round {index + 1} of {len(rounds)}", file=sys.stderr)
        first = index % len(names)
        for name in names[first:] + names[:first]:
            with contestants[name]() as ask, ThreadPoolExecutor(clients) as pool:
                ask(engine.encode(WARM_UP), WARM_UP_TOKENS)
                results[name].append(list(pool.map(ask, prompts, [max_tokens] * len(prompts))))
    return results


def joined(rounds: Sequence[Round]) -> list[Reply]:
    return [reply for replies in rounds for reply in replies]


def decode_speed(rounds: Sequence[Round]) -> float:
    replies = joined(rounds)
    return sum(reply.tokens - 1 for reply in replies) / sum(reply.arrivals[-1] - reply.arrivals[0] for reply in replies)


def throughput(rounds: Sequence[Round]) -> float:
    """From a round's first request to its last token, so prefill counts."""
    seconds = sum(max(reply.arrivals[-1] for reply in own) - min(reply.sent for reply in own) for own in rounds)
    return sum(reply.tokens for reply in joined(rounds)) / seconds


def print_speeds(
    title: str,
    unit: str,
    speed: Callable[[Sequence[Round]], float],
    results: Mapping[str, list[Round]],
    baselines: Sequence[str],
) -> None:
    rows = []
    for name, rounds in results.items():
        replies = joined(rounds)
        ratios = [f"{speed(rounds) / speed(results[baseline]):.2f}x" for baseline in baselines]
        waits = [reply.arrivals[0] - reply.sent for reply in replies]
        gap = max((later - earlier for reply in replies for earlier, later in pairwise(reply.arrivals)), default=0)
        seconds = [f"{value:.2f}" for value in (statistics.mean(waits), max(waits), gap)]
        rows.append([name, sum(reply.tokens for reply in replies), f"{speed(rounds):.1f}", *ratios, *seconds])
    against = [f"Against {baseline}" for baseline in baselines]
    delays = ["First token, mean s", "First token, worst s", "Longest gap, s"]
    contest.print_table([title, "Tokens", unit, *against, *delays], rows)


def print_equality(name: str, reference: str, results: Mapping[str, list[Round]]) -> None:
    equal = [a.text == b.text for a, b in zip(joined(results[name]), joined(results[reference]), strict=True)]
    print(f"\n{name} wrote the same text as {reference} for {sum(equal)} of {len(equal)} prompts.", flush=True)


if __name__ == "__main__":
    main()
