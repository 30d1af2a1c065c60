"""Prefill, and plain decoding after it, beside llama.cpp or ik_llama.cpp. All read --model, a GGUF file."""

import argparse
import shlex
from contextlib import ExitStack
from pathlib import Path

from benchmarks.common import contest, passes, peer
from forecheck import Engine

_TOKENS = 48


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", action="append", required=True, help="the folder of a llama-server, then its flags")
    parser.add_argument("--model", required=True)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--lengths", type=int, nargs="+", default=[512, 512, 512, 6000], help="repeat one for rounds")
    arguments = parser.parse_args()
    engine, context = Engine(arguments.model, None, threads=arguments.threads), max(arguments.lengths) + 2 * _TOKENS

    def prompt(length: int) -> contest.Prompt:
        return contest.Prompt(ids := passes.any_tokens(length), {}, ids)

    with ExitStack() as servers:
        contestants = {}
        for number, line in enumerate(arguments.peer, 1):
            folder, *flags = shlex.split(line)
            flags += ["-c", str(context), "--ignore-eos"]
            server = peer.llama_server(Path(folder), arguments.model, arguments.threads, _TOKENS, flags)
            contestants[f"Peer {number}"] = servers.enter_context(server)
        contestants["Forecheck"] = contest.forecheck(
            engine, speculation="off", temperature=0, max_tokens=_TOKENS, ignore_eos=True
        )
        runs = contest.compete(contestants, [(str(length), prompt(length)) for length in arguments.lengths], prompt(32))

    table = []
    for length in dict.fromkeys(arguments.lengths):
        alike = [[run for run in own if run.prompt_tokens == length] for own in runs.values()]
        prefill = [length * len(own) / sum(run.prefill_seconds for run in own) for own in alike]
        for name, speeds in ("Prefill of", prefill), ("Decoding after", list(map(contest.decode_speed, alike))):
            table.append([f"{name} {length}", *(f"{s:.1f}" for s in speeds), f"{speeds[-1] / max(speeds[:-1]):.2f}"])
    contest.print_table(["Tokens per second", *runs, "Ratio to the faster"], table)


if __name__ == "__main__":
    main()
