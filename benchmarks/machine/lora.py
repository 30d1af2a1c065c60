"""Times a pass with a LoRA adapter and without, in turn, after 64 tokens of context.

python -m benchmarks.machine.lora MODEL.gguf ADAPTER
"""

import argparse

import numpy as np

from benchmarks.common import passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("adapter")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=40)
    arguments = parser.parse_args()
    texts = [passes.load(arguments.model, arguments.threads, lora) for lora in (None, arguments.adapter)]
    for text in texts:
        passes.read_up_to(text, 64)
    for rows, repeats in [(1, arguments.repeats), (4, arguments.repeats), (64, arguments.repeats // 8 + 1)]:
        times = np.array([[passes.seconds(text, rows) for text in texts] for _ in range(repeats)])
        ratio = np.median(times[:, 1] / times[:, 0])
        print(f"{rows} rows: {1e3 * np.median(times[:, 0]):.1f} ms, and {ratio:.3f} times that with the adapter")


if __name__ == "__main__":
    main()
