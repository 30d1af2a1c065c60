"""What the lossy rule gains in speed, and how far it strays from the target, under greedy decoding."""

import itertools
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.common import contest
from forecheck import Engine

THRESHOLDS = [0.7, 0.5, 0.3, 0.2, 0.1, 0.03]


def main() -> None:
    parser = contest.common_arguments(__doc__)
    parser.add_argument("--plot", type=Path, required=True)
    arguments = parser.parse_args()
    engine, prompts = contest.load(arguments)
    prompts = [(task, prompt) for task, prompt in prompts if task != contest.EDITS]
    shortfalls: dict[str, list[list[float]]] = {}

    def contestant(name: str, engine: Engine, threshold: float | None) -> contest.Contestant:
        def run(prompt: contest.Prompt) -> contest.Run:
            engine.clear_cache()
            result = engine.generate(
                prompt.content,
                **prompt.options,
                temperature=0,
                max_tokens=arguments.max_tokens,
                logprobs=1,
                accept="threshold" if threshold else "match",
                threshold=threshold,
            )
            shortfalls.setdefault(name, []).append([pick.top[0][1] - pick.logprob for pick in result.logprobs or []])
            return contest.run_of(result)

        return run

    rules = {"exact": None} | {str(threshold): threshold for threshold in THRESHOLDS}
    contestants = {name: contestant(name, engine, threshold) for name, threshold in rules.items()}
    runs = contest.compete(contestants, prompts, contest.warm_up_prompt(engine))

    points, rows = {}, []
    for name in rules:
        gaps = list(itertools.chain(*shortfalls[name][1:]))  # without the warm-up
        strayed = 100 * sum(gap > 0 for gap in gaps) / len(gaps)
        speedup = contest.decode_speed(runs[name]) / contest.decode_speed(runs["exact"])
        points[name] = sum(gaps) / len(gaps), speedup
        equal = contest.count_equal(runs[name], runs["exact"])
        rows.append([name, f"{speedup:.2f}x", f"{strayed:.1f}%", f"{sum(gaps) / len(gaps):.3f}", equal])
    contest.print_table(
        ["Threshold", "Speed", "Tokens not the target's pick", "Nats lost per token", "Same answer"], rows
    )

    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*points.values(), strict=True), marker="o", color="#1a7f5a")
    for name, point in points.items():
        axes.annotate(name, point, xytext=(6, -12), textcoords="offset points")
    axes.set_xlabel("Logprob given up against the target's own pick, nats per token")
    axes.set_ylabel("Speed relative to exact speculation")
    axes.set_title("The threshold rule, labelled by threshold")
    axes.margins(0.1)
    axes.grid(alpha=0.3)
    figure.savefig(arguments.plot, dpi=130)


if __name__ == "__main__":
    main()
