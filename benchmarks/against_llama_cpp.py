"""Greedy decoding beside llama.cpp. Both read --model, a GGUF file."""

import argparse
import shlex
from contextlib import ExitStack
from pathlib import Path

import contest
import peer


def main() -> None:
    parser = contest.common_arguments(__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="the folder of llama-server")
    parser.add_argument("--peer", action="append", default=[], help="flags for one more llama-server; may be repeated")
    arguments = parser.parse_args()
    if not Path(arguments.model).is_file():
        parser.error("--model must be a GGUF file")
    compare_answers(arguments)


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


if __name__ == "__main__":
    main()
