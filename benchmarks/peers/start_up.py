"""Seconds from starting a process to its first token, beside llama.cpp. Both read --model, a GGUF file."""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common import contest

# It goes through no template, some of which are long.
PROMPT = "Three rivers are the"
# A shorter answer has no use for the draft, which would then not read the prompt.
_TOKENS = 3
# A virtual machine hands idle memory back to its host within seconds, and is then slow to get it again.
_IDLE_SECONDS = 8


def first_byte_seconds(command: list[object]) -> float:
    started = time.perf_counter()
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), **pipes) as process:  # type: ignore[call-overload]
        first = process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.stdout.read()
    if process.returncode or not first:
        raise SystemExit(f"This wrote nothing, or failed: {' '.join(map(str, command))}")
    return seconds


def after_idling_and_again(command: list[object]) -> tuple[float, float]:
    """Neither start depends on what the previous contestant left behind."""
    time.sleep(_IDLE_SECONDS)
    return first_byte_seconds(command), first_byte_seconds(command)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="the folder of llama-completion")
    parser.add_argument("--model", required=True)
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    theirs = [arguments.programs / "llama-completion", "-m", arguments.model, "-t", arguments.threads, "-n", _TOKENS]
    theirs += ["--temp", 0, "-no-cnv", "--no-display-prompt", "--no-warmup", "-p", PROMPT]
    ours = [sys.executable, "-m", "forecheck", "generate", "--model", arguments.model, "--threads", arguments.threads]
    ours += ["--raw", "--temperature", 0, "--max-tokens", _TOKENS, PROMPT]
    commands = {
        "llama.cpp": [*theirs, "-c", 512],  # It clears a cache for the whole context, so a short one starts it soonest.
        "Forecheck": [*ours, "--draft", arguments.draft],
        "Forecheck, no draft": [*ours, "--draft", "none"],
    }
    for command in commands.values():
        first_byte_seconds(command)  # brings its files into the system's cache
    rounds = [[after_idling_and_again(command) for command in commands.values()] for _ in range(arguments.rounds)]
    table = [
        [name, *(f"{statistics.median(pair[start] for pair in own):.2f}" for own in zip(*rounds, strict=True))]
        for start, name in enumerate(["After idling", "Again at once"])
    ]
    contest.print_table(["Seconds to the first token", *commands], table)


if __name__ == "__main__":
    main()
