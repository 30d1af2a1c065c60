"""Drives the programs of llama.cpp and of its fork ik_llama.cpp."""

import json
import shlex
import statistics
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.common import loopback
from benchmarks.common.contest import Contestant, Prompt, Run

GREEDY_AND_COLD = {"temperature": 0, "top_k": 1, "cache_prompt": False}


def server_command(programs: Path, model: Path, threads: int, slots: int, flags: Sequence[str]) -> list[object]:
    command = [programs / "llama-server", "-m", model, "-t", threads, "-c", 4096 * slots, "-np", slots]
    # Mapped weights could be paged out while the server waits for its turn.
    usage = subprocess.run([programs / "llama-server", "--help"], capture_output=True, text=True, check=False).stdout
    unmapped = ["--load-mode", "none"] if "--load-mode" in usage else ["--no-mmap"]
    return [*command, "--cache-ram", 0, *unmapped, *flags]


@contextmanager
def llama_server(
    programs: Path, model: Path, threads: int, max_tokens: int, flags: Sequence[str]
) -> Iterator[Contestant]:
    def run(prompt: Prompt) -> Run:
        body = {"prompt": prompt.tokens, "n_predict": max_tokens} | GREEDY_AND_COLD
        with loopback.request(f"{address}/completion", body) as response:
            answer = json.load(response)
        timings = answer["timings"]
        seconds = timings["prompt_ms"] / 1e3, timings["predicted_ms"] / 1e3
        passes = timings["predicted_n"] - 1 - timings.get("draft_n_accepted", 0)
        return Run(answer["content"], timings["predicted_n"], timings["prompt_n"], *seconds, passes)

    with loopback.server(server_command(programs, model, threads, 1, flags)) as address:
        yield run


def pass_seconds(line: str, model: Path, threads: int, sizes: Sequence[int], repeats: int) -> list[float]:
    """The median times of passes of so many rows over an empty context. `line` is llama-bench's folder and flags.

    Where the flags list several values, the best counts. Only the last row gets logits, which favours the peer.
    """
    folder, *flags = shlex.split(line)
    command = [Path(folder) / "llama-bench", "-m", model, "-t", threads, "-n", 0, "-r", repeats, "-o", "json", *flags]
    output = subprocess.run(
        [*map(str, command), "-p", ",".join(map(str, sizes))], capture_output=True, check=True
    ).stdout
    tests = json.loads(output[output.index(b"[\n") :])
    return [
        min(statistics.median(test["samples_ns"]) for test in tests if test["n_prompt"] == size) / 1e9 for size in sizes
    ]
