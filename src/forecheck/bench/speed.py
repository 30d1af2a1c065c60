"""Times plain decoding, a fixed chain and the planner, in turn on each prompt."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from forecheck import Engine

OVERALL = "overall"
# A difference smaller than this is within the noise of a short run.
_MIN_CLEAR_SPEEDUP = 1.05
_FIELDS_WITH_RANGE = ("plain_speed", "auto_speed", "auto_speedup", "chain_speedup")

_Runs = dict[str, Counter[str]]  # one prompt's counters, by mode


@dataclass(frozen=True)
class TaskReport:
    task: str
    prompts: int
    plain_speed: float  # tokens per second after the first
    auto_speed: float
    auto_speedup: float
    auto_tokens_per_pass: float
    first_token_seconds: float  # the mean, under `auto`
    # The fixed chain, beside the model of Leviathan et al. (arXiv 2211.17192, theorem 3.8).
    acceptance_rate: float  # the share of guesses accepted, given that their predecessors were
    draft_cost: float  # the time to draft one guess, relative to a plain step
    predicted_speedup: float  # if checking a chain cost no more than a plain step
    check_cost: float  # the time of a pass that checks a chain, relative to a plain step
    chain_length: float  # the mean, which is below the one asked for if lookup has no guess at times
    chain_speedup: float
    # For each position of the chain: the share of a draft model's or head's guesses that were accepted.
    acceptance_by_position: list[float]
    same_text: bool
    recommendation: str
    # The lowest and the highest of the single runs, for the speeds and the speed-ups.
    spread: dict[str, tuple[float, float]]


def expected_tokens(acceptance_rate: float, length: float) -> float:
    """Tokens per pass, if each guess of a chain is accepted with the same probability."""
    return length + 1 if acceptance_rate == 1 else (1 - acceptance_rate ** (length + 1)) / (1 - acceptance_rate)


def run_benchmark(
    engine: Engine,
    prompts: Sequence[tuple[str, Any]],
    chain_length: int,
    options: dict[str, Any],
    on_prompt: Callable[[], object] = lambda: None,
) -> list[TaskReport]:
    """A report for each task among the (task, prompt) pairs, and then one for them all."""
    modes: dict[str, Any] = {"plain": "off", "chain": chain_length, "auto": "auto"}
    engine.generate(engine.encode(prompts[0][1])[:1], max_tokens=8, ignore_eos=True)  # a warm-up
    by_task: dict[str, list[_Runs]] = {}
    for index, (task, prompt) in enumerate(prompts):
        # The order of the modes rotates, so that a drift in the machine's speed favours none of them.
        order = [list(modes)[(index + turn) % len(modes)] for turn in range(len(modes))]
        runs = {mode: _timed_run(engine, prompt, options | {"speculation": modes[mode]}) for mode in order}
        for token_ids, counts in runs.values():
            counts["differs"] = token_ids != runs["plain"][0]
        by_task.setdefault(task, []).append({mode: Counter(counts) for mode, (_, counts) in runs.items()})
        on_prompt()
    named = [*by_task.items(), (OVERALL, [each for group in by_task.values() for each in group])]
    return [_report_with_ranges(task, chain_length, group) for task, group in named]


def diagnose(report: TaskReport) -> str:
    """One sentence on what limits the speed, and what to try. It is inferred from the fixed chain's figures."""
    length, rate = report.chain_length, report.acceptance_rate
    if not report.plain_speed:
        return "The answers were too short to time, so try other --prompts."
    if length < 1:
        return "A lack of guesses limits the speed here, so try a small model as --draft, or prompts that edit a text."
    if report.check_cost > 1 + length / 4:
        cost = f"checking a chain takes {report.check_cost:.1f} times as long as a plain step"
        return f"Arithmetic limits this machine: {cost}, so try a smaller model, or more --threads if cores are idle."
    if (share := 1 - report.check_cost / (report.check_cost + length * report.draft_cost)) > 0.4:
        return f"Drafting limits the speed here: it takes {share:.0%} of the time, so try a smaller --draft, or none."
    if rate < 0.5:
        return f"Wrong guesses limit the speed here: {rate:.0%} are accepted, so try a --draft of the model's family."
    return "Memory bandwidth limits this machine: checking guesses costs little, so try a model with fewer bits."


def _report_with_ranges(task: str, chain_length: int, runs: Sequence[_Runs]) -> TaskReport:
    totals = {mode: sum((each[mode] for each in runs), Counter[str]()) for mode in runs[0]}
    # An answer of one token has no speed.
    singles = [vars(_report(task, chain_length, **each)) for each in runs if each["plain"]["decoded"]]
    values = {name: [single[name] for single in singles] for name in _FIELDS_WITH_RANGE if singles}
    spread = {name: (min(group), max(group)) for name, group in values.items()}
    return replace(_report(task, chain_length, **totals), spread=spread)


def _timed_run(engine: Engine, prompt: Any, options: dict[str, Any]) -> tuple[list[int], dict[str, Any]]:
    engine.clear_cache()
    chunks = list(engine.stream(prompt, **options))
    stats = chunks[-1].stats
    assert stats
    counts = {"prompts": 1, "decoded": len(chunks) - 1, "rejections": sum(bool(c.discarded) for c in chunks)}
    numbers = {name: value for name, value in vars(stats).items() if isinstance(value, int | float)}
    for name, by_origin in {"drafted": stats.drafted_by, "accepted": stats.accepted_by}.items():
        counts |= {f"{name} at {position}": count for position, count in enumerate(by_origin.get("model", ()))}
    return [chunk.token_id for chunk in chunks], numbers | counts


def _report(task: str, chain_length: int, plain: Counter[str], chain: Counter[str], auto: Counter[str]) -> TaskReport:
    plain_speed, chain_speed, auto_speed = (
        _ratio(run["decoded"], run["decode_seconds"]) for run in (plain, chain, auto)
    )
    acceptance_rate = _ratio(chain["accepted"], chain["accepted"] + chain["rejections"])
    draft_cost = _ratio(chain["draft_seconds"], chain["drafted"]) * plain_speed
    length = _ratio(chain["drafted"], chain["target_passes"])
    reached = [position for position in range(chain_length) if chain[f"drafted at {position}"]]
    return TaskReport(
        task=task,
        prompts=plain["prompts"],
        plain_speed=plain_speed,
        auto_speed=auto_speed,
        auto_speedup=_ratio(auto_speed, plain_speed),
        auto_tokens_per_pass=_ratio(auto["decoded"], auto["target_passes"]),
        first_token_seconds=auto["prefill_seconds"] / auto["prompts"],
        acceptance_rate=acceptance_rate,
        draft_cost=draft_cost,
        predicted_speedup=expected_tokens(acceptance_rate, length) / (length * draft_cost + 1),
        check_cost=_ratio(chain["decode_seconds"] - chain["draft_seconds"], chain["target_passes"]) * plain_speed,
        chain_length=length,
        chain_speedup=_ratio(chain_speed, plain_speed),
        acceptance_by_position=[chain[f"accepted at {each}"] / chain[f"drafted at {each}"] for each in reached],
        same_text=not chain["differs"] and not auto["differs"],
        recommendation=_recommend({"auto": auto_speed, "off": plain_speed, str(chain_length): chain_speed}),
        spread={},
    )


def _recommend(speeds: dict[str, float]) -> str:
    """A value for `speculation`: the default, unless another clearly beat it."""
    best = max(speeds, key=speeds.__getitem__)
    return best if speeds[best] > _MIN_CLEAR_SPEEDUP * speeds["auto"] else "auto"


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
