"""Drives llama.cpp's own programs."""

import json
import statistics
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import loopback
from contest import Contestant, Run

GREEDY_AND_COLD = {"temperature": 0, "top_k": 1, "cache_prompt": False}


def server_command(programs: Path, model: Path, threads: int, slots: int, flags: Sequence[str]) -> list[object]:
    command = [programs / "llama-server", "-m", model, "-t", threads, "-c", 4096 * slots, "-np", slots]
    # Mapped weights could be paged out while the server waits for its turn.
    return [*command, "--cache-ram", 0, "--load-mode", "none", *flags]


@contextmanager
def llama_server(
    programs: Path, model: Path, threads: int, max_tokens: int, flags: Sequence[str]
) -> Iterator[Contestant]:
    def run(tokens: list[int]) -> Run:
        body = {"prompt": tokens, "n_predict": max_tokens, "return_tokens": True} | GREEDY_AND_COLD
        with loopback.request(f"{address}/completion", body) as response:
            answer = json.load(response)
        timings = answer["timings"]
        return Run(answer["tokens"], timings["prompt_n"], timings["prompt_ms"] / 1e3, timings["predicted_ms"] / 1e3)

    with loopback.server(server_command(programs, model, threads, 1, flags)) as address:
        yield run


def pass_seconds(programs: Path, model: Path, threads: int, rows: int, repeats: int) -> float:
    """The median time of a pass over an empty context, with the better of its two attention kernels.

    It computes logits for the last row only, which favours llama.cpp.
    """
    command = [programs / "llama-bench", "-m", model, "-t", threads, "-p", rows, "-n", 0, "-r", repeats, "-fa", "0,1"]
    output = subprocess.run([*map(str, command), "-o", "json"], capture_output=True, check=True).stdout
    return float(min(statistics.median(test["samples_ns"]) for test in json.loads(output))) / 1e9
