"""How the time of a pass and the cache's size grow with the context. --model is a GGUF file."""

import argparse
import statistics

from benchmarks.common import contest, passes
from forecheck.backends.sequence_cache import SequenceCache

_ROUNDS = 15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--contexts", type=int, nargs="+", default=[800, 2000, 4000, 8000])
    arguments = parser.parse_args()
    longest = passes.load(arguments.model, arguments.threads)
    texts, megabytes = {}, {}
    for length in sorted({0, *arguments.contexts}):
        passes.read_up_to(longest, length)
        megabytes[length] = longest.spec.size(length) / 1e6
        texts[length] = SequenceCache(longest.backend, longest.spec)
        if length:
            texts[length].copy_prefix(longest, length)

    cases = [(length, rows) for length in texts for rows in (1, 4)]
    rounds = [[passes.seconds(texts[length], rows) for length, rows in cases] for _ in range(_ROUNDS)]
    times = {case: 1e3 * statistics.median(own) for case, own in zip(cases, zip(*rounds, strict=True), strict=True)}
    table = []
    for length, size in megabytes.items():
        one, four = times[length, 1], times[length, 4]
        added = f"{one - times[0, 1]:.0f} and {four - times[0, 4]:.0f}"
        table.append([length, f"{one:.0f}", f"{four:.0f}", f"{four / one:.2f}", added, f"{size:.0f}"])
    contest.print_table(["Context", "1 row, ms", "4 rows, ms", "Ratio", "Of which attention, ms", "Cache, MB"], table)


if __name__ == "__main__":
    main()
