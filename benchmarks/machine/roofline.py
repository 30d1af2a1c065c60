"""Plain decoding beside the fastest way found to read memory. --model is a GGUF file with no experts."""

import argparse
import os
import statistics
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import gguf

from benchmarks.common import contest, passes
from forecheck import Engine

_ROUNDS, _TOKENS = 21, 12
_FLAGS = ("-O3", "-march=native", "-std=c++17", "-pthread")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    sizes = {tensor.name: int(tensor.n_bytes) for tensor in gguf.GGUFReader(arguments.model).tensors}
    # A token reads only its own row of an embedding that is not the head too.
    size = sum(sizes.values()) - (sizes["token_embd.weight"] if "output.weight" in sizes else 0)
    engine = Engine(arguments.model, None, threads=arguments.threads)
    decode = contest.forecheck(engine, speculation="off", temperature=0, max_tokens=_TOKENS, ignore_eos=True)
    prompt = contest.Prompt(ids := passes.any_tokens(16), {}, ids)

    decoding, reading = [], defaultdict(list)  # GB/s, and the same by streams for each thread
    with tempfile.TemporaryDirectory() as folder:
        probe, source = Path(folder) / "probe", Path(__file__).with_name("read_memory.cpp")
        subprocess.run([os.environ.get("CXX", "c++"), *_FLAGS, source, "-o", probe], check=True)
        command = [str(probe), str(size), str(arguments.threads)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as reader:
            assert reader.stdin and reader.stdout
            for _ in range(_ROUNDS):
                print(file=reader.stdin, flush=True)
                while line := reader.stdout.readline().strip():
                    pattern, speed = line.split(",")
                    reading[pattern].append(float(speed))
                decoding.append(size * contest.decode_speed([decode(prompt)]) / 1e9)

    speeds = {pattern: statistics.median(own) for pattern, own in reading.items()}
    contest.print_table(["Streams for each thread", *speeds], [["GB/s", *(f"{s:.1f}" for s in speeds.values())]])
    ours, best = statistics.median(decoding), max(speeds.values())
    print(f"\nDecoding reads {size / 1e9:.2f} GB a token at {ours:.1f} GB/s: {ours / best:.0%} of the best.")


if __name__ == "__main__":
    main()
