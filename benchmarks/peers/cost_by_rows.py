"""The cost of a pass by its rows, and of a prefill, beside the faster peer. All read --model, a GGUF file."""

import argparse
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from benchmarks.common import contest, passes, peer
from forecheck import Engine

_REPEATS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", action="append", required=True, help="the folder of a llama-bench, then its flags")
    parser.add_argument("--model", required=True)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rows", type=int, nargs="*", default=[1, 2, 3, 4, 6, 8, 12, 16], help="sizes of pass")
    parser.add_argument("--prefill", type=int, default=512, help="the prompt's length, or 0 for none")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--same-logits", action="store_true", help="logits for the last row only, as the peers have")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    engine = Engine(arguments.model, None, threads=arguments.threads)
    text, prefill = engine._models.target.kv_cache.new_sequence(), contest.forecheck(engine, max_tokens=1)

    def in_turn(sizes: Sequence[int], repeats: int, ours: Callable[[int], float]) -> dict[int, list[float]]:
        """For each size, the median milliseconds of each peer and then of Forecheck. Each round visits them all."""
        rounds = [
            [
                *(
                    peer.pass_seconds(line, arguments.model, arguments.threads, sizes, repeats)
                    for line in arguments.peer
                ),
                [statistics.median(ours(size) for _ in range(repeats)) for size in sizes],
            ]
            for _ in range(arguments.rounds if sizes else 0)
        ]
        by_contestant = list(zip(*rounds, strict=True))
        return {
            size: [1e3 * statistics.median(each[i] for each in own) for own in by_contestant]
            for i, size in enumerate(sizes)
        }

    def read_prompt(length: int) -> float:
        return prefill(contest.Prompt(ids := passes.any_tokens(length), {}, ids)).prefill_seconds

    by_rows = in_turn(arguments.rows, _REPEATS, lambda size: passes.seconds(text, size, not arguments.same_logits))
    times = by_rows | in_turn([arguments.prefill] if arguments.prefill else [], 1, read_prompt)
    contest.print_table(
        ["Rows", *(f"Peer {i + 1}, ms" for i in range(len(arguments.peer))), "Forecheck, ms", "Speed over the faster"],
        [[rows, *(f"{time:.1f}" for time in own), f"{min(own[:-1]) / own[-1]:.2f}"] for rows, own in times.items()],
    )
    if arguments.plot:
        plot(
            {rows: [min(own[:-1]), own[-1]] for rows, own in by_rows.items()},
            Path(arguments.model).stem,
            arguments.plot,
        )


def plot(milliseconds: Mapping[int, list[float]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, times in zip(("The faster peer", "Forecheck"), zip(*milliseconds.values(), strict=True), strict=True):
        axes.plot(list(milliseconds), times, marker="o", label=name)
    axes.set(title=title, xlabel="Rows in a pass", ylabel="Milliseconds", xticks=list(milliseconds), ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
