"""Greedy decoding, prefill and the cost of a pass, beside llama.cpp. Both read --model, a GGUF file."""

import argparse
import shlex
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

import contest
import peer
from forecheck.backends.cached_text import CachedText
from forecheck.backends.native.backend import NativeRuntime
from forecheck.backends.native.weights import STORED
from forecheck.checkpoints.checkpoint import open_checkpoint


def main() -> None:
    parser = contest.common_arguments(__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="the folder of llama-server and llama-bench")
    parser.add_argument("--peer", action="append", default=[], help="flags for one more llama-server; may be repeated")
    parser.add_argument("--rows", type=int, nargs="*", default=[1, 2, 4, 8, 16], help="sizes of pass to time")
    arguments = parser.parse_args()
    if not Path(arguments.model).is_file():
        parser.error("--model must be a GGUF file")
    compare_answers(arguments)
    if arguments.rows:
        compare_passes(arguments)


def compare_answers(arguments: argparse.Namespace) -> None:
    engine, prompts = contest.load(arguments)
    peers = {"llama.cpp": ""} | {f"llama.cpp {number}": flags for number, flags in enumerate(arguments.peer, 1)}
    with ExitStack() as servers:
        contestants = {}
        for name, flags in peers.items():
            print(f"{name}: {flags or 'no speculation'}")
            contestants[name] = servers.enter_context(
                peer.llama_server(
                    arguments.programs, arguments.model, arguments.threads, arguments.max_tokens, shlex.split(flags)
                )
            )
        for speculation in ("off", "auto"):
            contestants[f"Forecheck {speculation}"] = contest.forecheck(
                engine, speculation=speculation, temperature=0, max_tokens=arguments.max_tokens
            )
        runs = contest.compete(contestants, prompts, contest.warm_up_prompt(engine))

    contest.print_decoding(runs, prompts, baseline="llama.cpp")
    rows = []
    for name, own in runs.items():
        seconds, plain = (
            sum(run.prefill_seconds for run in own),
            runs["llama.cpp" if name in peers else "Forecheck off"],
        )
        speed = sum(run.prompt_tokens for run in own) / seconds
        rows.append([name, f"{speed:.0f}", f"{seconds / len(own):.2f}", contest.count_equal(own, plain)])
    contest.print_table(["", "Prefill, tokens/s", "Mean seconds to first token", "Equal to its own plain answer"], rows)


def compare_passes(arguments: argparse.Namespace) -> None:
    text = CachedText(NativeRuntime(arguments.threads).load(open_checkpoint(arguments.model), STORED))

    def our_seconds(count: int) -> float:
        rows = [row._replace(wants_logits=True) for row in text.rows(range(100, 100 + count), wants_logits=True)]
        started = time.perf_counter()
        text.backend.run(rows)
        return time.perf_counter() - started

    table = []
    for count in arguments.rows:
        rounds = [
            (
                peer.pass_seconds(arguments.programs, arguments.model, arguments.threads, count),
                statistics.median(our_seconds(count) for _ in range(5)),
            )
            for _ in range(3)
        ]
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        table.append([count, f"{theirs * 1e3:.0f}", f"{ours * 1e3:.0f}", f"{ours / theirs:.2f}"])
    contest.print_table(["Rows in a pass", "llama.cpp, ms", "Forecheck, ms", "Ratio"], table)


if __name__ == "__main__":
    main()
