"""Plain decoding of a GGUF file that is larger than this machine's memory, beside llama.cpp, which maps it."""

import argparse
import re
import resource
import subprocess
from pathlib import Path

from benchmarks.common import contest
from forecheck import Engine

PROMPT = "Three rivers"


def theirs(arguments: argparse.Namespace) -> float:
    command = [arguments.programs / "llama-completion", "-m", arguments.model, "-t", arguments.threads, "-c", 512]
    command += ["-n", arguments.tokens, "--ignore-eos", "--temp", 0, "-no-cnv", "--no-warmup", "-p", PROMPT]
    finished = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, check=True)
    (milliseconds,) = re.findall(rb": +eval time =.*\( *([\d.]+) ms per token", finished.stderr)
    return float(milliseconds) / 1e3


def ours(arguments: argparse.Namespace) -> float:
    with Engine(arguments.model, None, threads=arguments.threads) as engine:
        print(engine.info)
        stats = engine.generate(
            PROMPT, temperature=0, max_tokens=arguments.tokens, ignore_eos=True, speculation="off"
        ).stats
    return stats.decode_seconds / (stats.generated_tokens - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="the folder of llama-completion")
    parser.add_argument("--model", required=True, help="in Q8_0, since llama.cpp would copy Q4_K into memory")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=4)
    arguments = parser.parse_args()
    own, peer = ours(arguments), theirs(arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    heading = ["llama.cpp, seconds a token", "Forecheck", "Ratio", "Forecheck's peak, GB"]
    contest.print_table(heading, [[f"{figure:.2f}" for figure in (peer, own, peer / own, peak)]])


if __name__ == "__main__":
    main()
