"""Greedy decoding beside llama.cpp and ik_llama.cpp. All read --model, a GGUF file."""

import shlex
from contextlib import ExitStack
from pathlib import Path

from benchmarks.common import contest, peer


def main() -> None:
    parser = contest.common_arguments(__doc__)
    parser.add_argument(
        "--peer", action="append", required=True, help="the folder of a llama-server, then its flags; may be repeated"
    )
    arguments = parser.parse_args()
    if not Path(arguments.model).is_file():
        parser.error("--model must be a GGUF file")
    engine, prompts = contest.load(arguments)
    with ExitStack() as servers:
        contestants, plain = {}, dict[str, str]()
        for number, line in enumerate(arguments.peer, 1):
            folder, *flags = shlex.split(line)
            print(f"{(name := f'Peer {number}')}: {line}")
            server = peer.llama_server(Path(folder), arguments.model, arguments.threads, arguments.max_tokens, flags)
            contestants[name] = servers.enter_context(server)
            plain[name] = plain.setdefault(folder, name)
        peers = list(contestants)
        for speculation in ("off", "auto"):
            plain[name := f"Forecheck {speculation}"] = "Forecheck off"
            contestants[name] = contest.forecheck(
                engine, speculation=speculation, temperature=0, max_tokens=arguments.max_tokens
            )
        runs = contest.compete(contestants, prompts, contest.warm_up_prompt(engine))

    contest.print_decoding(runs, prompts, baselines=peers)
    rows = []
    for name, own in runs.items():
        seconds = sum(run.prefill_seconds for run in own)
        speed = sum(run.prompt_tokens for run in own) / seconds
        rows.append([name, f"{speed:.0f}", f"{seconds / len(own):.2f}", contest.count_equal(own, runs[plain[name]])])
    contest.print_table(["", "Prefill, tokens/s", "Mean seconds to first token", "Equal to its first setting's"], rows)


if __name__ == "__main__":
    main()
