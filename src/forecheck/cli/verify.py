"""`forecheck verify`."""

import json
from typing import Annotated

import typer

from forecheck.bench import verify as checks
from forecheck.bench.prompts import read_prompts
from forecheck.cli.flags import Json, ModelFlags, Prompts, Raw, Threshold
from forecheck.cli.terminal import printable, report


def verify(
    model: ModelFlags,
    prompts: Prompts = None,
    max_tokens: Annotated[int, typer.Option(min=4, help="For each answer.")] = 32,
    samples: Annotated[int, typer.Option(min=100, help="Tokens in each test of the distribution.")] = checks.SAMPLES,
    seed: Annotated[int, typer.Option(help="For the sampled answers.")] = 0,
    accept: Annotated[str | None, typer.Option(help="Check this rule only. Default: match and rejection.")] = None,
    threshold: Threshold = None,
    raw: Raw = False,
    as_json: Json = False,
) -> None:
    """Check that speculation changes nothing. Exits with 1 if it does."""
    chosen = read_prompts(prompts)
    engine = model.load()
    rule = None if accept is None and threshold is None else {"accept": accept, "threshold": threshold}
    results = []
    for check in checks.verify(
        engine, [prompt.encode(engine, raw) for prompt in chosen], max_tokens, samples, seed, rule
    ):
        results.append(check)
        line = f"{'pass' if check.passed else 'FAIL'}  {check.name}: {check.detail}"
        if as_json:
            report(line)
        else:
            print(printable(line), flush=True)
    passed = all(check.passed for check in results)
    if as_json:
        print(json.dumps({"passed": passed, "checks": [vars(check) for check in results]}))
    if not passed:
        raise typer.Exit(1)
