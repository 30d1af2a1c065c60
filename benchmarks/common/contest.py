"""Runs contestants in turn, prompt by prompt, and reports their speeds as ratios."""

import argparse
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forecheck import Engine, Result
from forecheck.bench.prompts import read_prompts

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Edits are so easy to draft that they would flatter the overall figure.
EDITS = "edit"
APART = (EDITS, "French", "German", "Russian", "Chinese")  # from the overall figure


@dataclass(frozen=True)
class Run:
    answer: list[int] | str  # as the contestant gives it
    length: int  # tokens
    prompt_tokens: int
    prefill_seconds: float
    decode_seconds: float  # from the first token to the last
    passes: int = 0  # of the target, if known


@dataclass(frozen=True)
class Prompt:
    content: Any  # as `Engine.generate` takes it
    options: dict[str, Any]  # for the template
    tokens: list[int]


Contestant = Callable[[Prompt], Run]
Prompts = list[tuple[str, Prompt]]  # with each one's task
# It does nothing to a model that cannot think.
NO_THINKING: dict[str, Any] = {"template_options": {"enable_thinking": False}}


def common_arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--weights")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--memory-gb", type=float)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--prompts", type=Path, help="as for `forecheck bench`; the built-in edits are added")
    parser.add_argument("--ids", help="only the prompts with these ids, separated by commas")
    return parser


def load(arguments: argparse.Namespace) -> tuple[Engine, Prompts]:
    draft = None if arguments.draft == "none" else arguments.draft
    settings = {"weights": arguments.weights, "threads": arguments.threads, "memory_gb": arguments.memory_gb}
    engine = Engine(arguments.model, draft, backend="native", **settings)
    print(engine.info)
    prompts = read_prompts(arguments.prompts)
    if arguments.ids:
        prompts = [prompt for prompt in prompts if prompt.id in arguments.ids.split(",")]
    if not prompts:
        raise SystemExit(f"No prompt has any of the ids {arguments.ids}.")
    if arguments.prompts:
        prompts += [prompt for prompt in read_prompts(None) if prompt.task == EDITS]
    return engine, [(prompt.task, make_prompt(engine, prompt.checked(engine))) for prompt in prompts]


def make_prompt(engine: Engine, content: Any) -> Prompt:
    options: dict[str, Any] = {} if isinstance(content, str) else NO_THINKING
    return Prompt(content, options, engine.encode(content, **options))


def run_of(result: Result) -> Run:
    ids, stats = result.token_ids, result.stats
    return Run(ids, len(ids), stats.prompt_tokens, stats.prefill_seconds, stats.decode_seconds, stats.target_passes)


def forecheck(engine: Engine, **options: Any) -> Contestant:
    def run(prompt: Prompt) -> Run:
        engine.clear_cache()
        return run_of(engine.generate(prompt.content, **prompt.options, **options))

    return run


def compete(contestants: Mapping[str, Contestant], prompts: Prompts, warm_up: Prompt) -> dict[str, list[Run]]:
    names = list(contestants)
    for contestant in contestants.values():
        contestant(warm_up)
    runs: dict[str, list[Run]] = {name: [] for name in names}
    for index, (task, prompt) in enumerate(prompts):
        print(f"prompt {index + 1} of {len(prompts)} ({task})", file=sys.stderr)
        first = index % len(names)
        for name in names[first:] + names[:first]:
            runs[name].append(contestants[name](prompt))
    return runs


def warm_up_prompt(engine: Engine) -> Prompt:
    return make_prompt(engine, [{"role": "user", "content": "Name three rivers in one sentence."}])


def decode_speed(runs: Sequence[Run]) -> float:
    return sum(run.length - 1 for run in runs) / sum(run.decode_seconds for run in runs)


def print_decoding(runs: Mapping[str, list[Run]], prompts: Prompts, baselines: Sequence[str]) -> None:
    """Tokens per second by task, each with its ratio to the best of the baselines in that task."""
    tasks = [task for task, _ in prompts]
    groups = {"overall": [i for i, task in enumerate(tasks) if task not in APART]}
    groups |= {name: [i for i, task in enumerate(tasks) if task == name] for name in tasks}
    rows = []
    for group, members in groups.items():
        speeds = {name: decode_speed([runs[name][i] for i in members]) for name in runs if members}
        best = max(speeds.get(name, 0) for name in baselines)
        rows.append([group, *(f"{speed:.3g} ({speed / best:.2f}x)" for speed in speeds.values())])
    print_table(["Decoding, tokens/s", *runs], rows)


def count_equal(runs: Sequence[Run], plain: Sequence[Run]) -> str:
    return f"{sum(a.answer == b.answer for a, b in zip(runs, plain, strict=True))} of {len(runs)}"


def print_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print()
    for row in [heading, ["---"] * len(heading), *rows]:
        print("|", " | ".join(map(str, row)), "|", flush=True)
