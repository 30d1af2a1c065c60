"""`forecheck generate`."""

import contextlib
import dataclasses
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import rich_click as click
from tqdm import tqdm

from forecheck import ForecheckError, OptionError, PromptError, Result
from forecheck.bench.prompts import BadPrompt, BenchPrompt, as_prompt, parse_prompts
from forecheck.cli import flags, terminal
from forecheck.cli.display import Display
from forecheck.cli.flags import Values, command, flag
from forecheck.files import decode_text, read_text

_STANDARD_INPUT = Path("-")
_AT_ONCE = 32  # as many as the engine runs


@command(
    click.RichArgument(["prompt"], required=False, help="Default: --prompt-file, or standard input."),
    flag("--prompt-file", flags.FILE, "Read the prompt from this file, after any argument. - is standard input."),
    flag("--prompts", flags.FILE, "Answer each prompt of this file, as text or JSON, with a line of JSON."),
    flags.SYSTEM,
    flags.RAW,
    flag("--logprobs", int, "With --json: logprobs, and this many best tokens."),
    flags.JSON,
    *flags.MODEL,
    *flags.PROMPT_CACHE,
    *flags.ANSWER,
    *flags.TOOLS,
)
def generate(**values: Any) -> None:
    """Write one answer, or one for each prompt of a file."""
    options = flags.read_options(values)
    if "logprobs" in options and not (values["as_json"] or values["prompts"]):
        raise OptionError("Logprobs are only shown in JSON. Add --json.")
    if values["raw"] and values["system"] is not None:
        raise OptionError("--system needs the chat template, so it cannot go with --raw.")
    (_write_batch if values["prompts"] else _write_one)(values, options)


def _write_one(values: Values, options: dict[str, Any]) -> None:
    argument, file = values["prompt"], values["prompt_file"]
    is_piped = argument is None and not sys.stdin.isatty()
    added = _read(file or _STANDARD_INPUT) if file or is_piped else ""
    text = "\n\n".join(filter(None, [argument, added]))
    if not (text if values["raw"] else text.strip()):
        raise PromptError("The prompt is empty. Give it as an argument, with --prompt-file, or on standard input.")

    if file and not added.strip():
        terminal.report("warning: --prompt-file is empty.")
    engine = flags.load_engine(values)
    if argument is not None and not file and terminal.may_have_input():
        terminal.report("warning: Standard input is ignored. To add it to the prompt, pass --prompt-file -")
    prompt = as_prompt(text, engine, values["raw"], values["system"])
    if added and not isinstance(prompt, str):
        # Whether a file ends with a line break is its editor's choice, not part of the message.
        prompt[-1]["content"] = text.rstrip("\n")
    screen, chunks = Display(engine, values, writes_answer=not values["as_json"]), []
    for chunk in engine.stream(prompt, **options):
        screen.show(chunk)
        chunks.append(chunk)
    if values["as_json"]:
        print(json.dumps(_fields(Result.from_chunks(chunks))))


def _write_batch(values: Values, options: dict[str, Any]) -> None:
    if values["prompt"] is not None or values["prompt_file"]:
        raise OptionError("--prompts gives all the prompts. Leave out the other one, or make it --system.")
    path = values["prompts"]
    prompts = parse_prompts(_read(path), "Standard input" if path == _STANDARD_INPUT else str(path))

    def answer(prompt: BenchPrompt | BadPrompt) -> dict[str, Any]:
        if isinstance(prompt, BadPrompt):
            return {"id": prompt.id, "error": prompt.error}
        try:
            result = engine.generate(as_prompt(prompt.content, engine, values["raw"], values["system"]), **options)
        except ForecheckError as cause:
            return {"id": prompt.id, "error": f"{prompt.place}: {cause}"}
        return {"id": prompt.id} | _fields(result)

    failures = 0
    # The engine closes first, which ends the answers that the threads wait for.
    with ThreadPoolExecutor(_AT_ONCE) as threads, flags.load_engine(values) as engine:
        with contextlib.suppress(PromptError):  # A bad option would fail every prompt.
            engine.stream(as_prompt("?", engine, values["raw"], values["system"]), **options)
        lines = threads.map(answer, prompts)
        for line in tqdm(lines, total=len(prompts), unit="prompt", leave=False, disable=sys.stdout.isatty() or None):
            print(json.dumps(line), flush=True)
            failures += "error" in line
    if failures:
        terminal.report(f"error: {failures} of {len(prompts)} prompts got no answer. Their lines say why.")
        sys.exit(1)


def _fields(result: Result) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(result).items() if value or name == "text"}


def _read(file: Path) -> str:
    return decode_text(sys.stdin.buffer.read(), "Standard input") if file == _STANDARD_INPUT else read_text(file)
