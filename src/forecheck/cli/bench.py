"""`forecheck bench`."""

import json
import logging
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import rich_click as click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from tqdm import tqdm

from forecheck.bench.plot import check_plot, save_plot
from forecheck.bench.prompts import read_prompts
from forecheck.bench.speed import TaskReport, diagnose, run_benchmark
from forecheck.cli.flags import (
    FILE,
    JSON,
    MODEL_FLAGS,
    PROMPTS,
    PROMPTS_FORMAT,
    RAW,
    command,
    flag,
    load_language_model,
)
from forecheck.cli.terminal import escape_controls

# A head that suits its target gets well over half right, and one that knows only common words up to this share.
_NEAR_CHANCE = 0.15
_LEGEND = """
A gain is the speed over plain decoding. The rate and the costs are for a fixed chain of {length} guesses.
The costs are the time to draft one guess and to check the chain, where a plain step takes 1.
"""


@command(
    PROMPTS,
    PROMPTS_FORMAT,
    flag("--max-tokens", click.IntRange(2), "The most tokens in each answer.", default=128),
    flag("--temperature", float, "The sampling temperature. 0 is greedy.", default=0),
    flag("--seed", int, "The seed of every run, so that all write the same text.", default=0),
    flag("--chain", click.IntRange(1, 64), "The number of guesses per pass in the fixed-length mode.", default=4),
    flag("--rounds", click.IntRange(1, 100), "How many times each prompt runs in each mode.", default=1),
    RAW,
    JSON,
    flag("--plot", FILE, "Draw the speed-ups in this PNG, SVG or PDF file. Needs matplotlib."),
    *MODEL_FLAGS,
)
def bench(prompts: Path | None, chain: int, raw: bool, as_json: bool, plot: Path | None, **values: Any) -> None:
    """Measure the speed with and without speculation, on this machine."""
    chosen = read_prompts(prompts, values["prompts_format"], raw)
    if plot:
        check_plot(plot)
    engine = load_language_model(values)
    checked = [(prompt.task, prompt.checked(engine, raw)) for prompt in chosen] * values["rounds"]
    options = {name: values[name] for name in ("max_tokens", "temperature", "seed")}
    with tqdm(total=len(checked), unit="prompt", leave=False, disable=None) as progress:
        reports = run_benchmark(engine, checked, chain, options, progress.update)

    first = reports[-1].acceptance_by_position[:1]
    if engine.info.draft_head and first and first[0] < _NEAR_CHANCE:
        logging.getLogger("forecheck").warning(
            f"Only {first[0]:.0%} of the head's first guesses were accepted, which is near chance. It may have been "
            "trained for another model, or Forecheck may read it wrongly. Try another --draft."
        )
    # PyTorch rounds by the shape of a batch, so there a text may differ from the plain one without any fault.
    is_exact = engine.info.backend == "native"
    if as_json:
        *tasks, overall = map(asdict, reports)
        settings = options | {"chain": chain, "rounds": values["rounds"]}
        print(json.dumps({"engine": asdict(engine.info), "settings": settings, "tasks": tasks, "overall": overall}))
    else:
        _print_table(reports, chain, is_exact)
    if plot:
        save_plot(reports, chain, escape_controls(f"{engine.info.model} ({engine.info.weights})"), plot)
    if is_exact and not reports[-1].same_text:
        sys.exit(1)


def _print_table(reports: Sequence[TaskReport], length: int, is_exact: bool) -> None:
    columns = {
        "plain\ntok/s": "{plain_speed:.1f}",
        "auto\ntok/s": "{auto_speed:.1f}",
        "auto\ngain": "{auto_speedup:.2f}x",
        "chain\ngain": "{chain_speedup:.2f}x",
        "accept\nrate": "{acceptance_rate:.0%}",
        "draft\ncost": "{draft_cost:.2f}",
        "check\ncost": "{check_cost:.2f}",
        "use": "{recommendation}",
    }
    table = Table("task", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in columns:
        table.add_column(heading, justify="right", no_wrap=True)
    for each in reports:
        table.add_row(Text(escape_controls(each.task)), *(cell.format(**vars(each)) for cell in columns.values()))
        if len(set(each.spread.get("plain_speed", ()))) > 1:
            for label, end in [("lowest", 0), ("highest", 1)]:
                ends = {name: pair[end] for name, pair in each.spread.items()}
                cells = (cell.format(**ends) if re.split("[{:}]", cell)[1] in ends else "" for cell in columns.values())
                table.add_row(f"  {label}", *cells, style="dim")
    overall = reports[-1]
    differed = "SOME RUNS DIFFERED" if is_exact else "Some runs differed, as rounding allows on PyTorch"
    Console(highlight=False, markup=False).print(table)
    print(_LEGEND.format(length=length))
    if shares := overall.acceptance_by_position:
        print(f"The draft's accepted guesses, by position: {', '.join(f'{share:.0%}' for share in shares)}.")
    print(f"The first token took {overall.first_token_seconds:.2f} s on average.")
    print("Every run wrote the same text." if overall.same_text else f"{differed}: try `forecheck verify`.")
    print(f"Recommendation: --speculation {overall.recommendation}\n\n{diagnose(overall)}")
