"""`forecheck generate`."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

import rich_click as click

from forecheck import OptionError, PromptError, Result
from forecheck.cli import flags
from forecheck.cli.display import Display
from forecheck.cli.flags import command, flag
from forecheck.files import decode_text, read_text


@command(
    click.RichArgument(["prompt"], required=False, help="Default: --prompt-file, or standard input."),
    flag("--prompt-file", flags.FILE, "Read the prompt from this file."),
    flags.SYSTEM,
    flags.RAW,
    flag("--logprobs", int, "With --json: logprobs, and this many best tokens."),
    flags.JSON,
    *flags.MODEL,
    *flags.PROMPT_CACHE,
    *flags.ANSWER,
    *flags.TOOLS,
)
def generate(prompt: str | None, system: str | None, raw: bool, as_json: bool, **values: Any) -> None:
    """Write one answer."""
    text, options = _read_prompt(prompt, values["prompt_file"]), flags.read_options(values)
    if not (text if raw else text.strip()):
        raise PromptError("The prompt is empty. Give it as an argument, with --prompt-file, or on standard input.")
    if "logprobs" in options and not as_json:
        raise OptionError("Logprobs are only shown in JSON. Add --json.")
    if raw and system is not None:
        raise OptionError("--system needs the chat template, so it cannot go with --raw.")

    engine = flags.load_engine(values)
    messages = [] if system is None else [{"role": "system", "content": system}]
    # Whether a file ends with a line break is its editor's choice, not part of the message.
    messages.append({"role": "user", "content": text.rstrip("\n") if prompt is None else text})
    is_chat = system is not None or (engine.info.has_chat_template and not raw)
    screen, chunks = Display(engine, values, writes_answer=not as_json), []
    for chunk in engine.stream(messages if is_chat else text, **options):
        screen.show(chunk)
        chunks.append(chunk)
    if as_json:
        fields = dataclasses.asdict(Result.from_chunks(chunks))
        print(json.dumps({name: value for name, value in fields.items() if value or name == "text"}))


def _read_prompt(prompt: str | None, file: Path | None) -> str:
    if prompt is not None and file is not None:
        raise OptionError("Give the prompt as an argument or with --prompt-file, not both.")
    if prompt is not None:
        return prompt
    if file is not None:
        return read_text(file)
    if sys.stdin.isatty():
        return ""
    return decode_text(sys.stdin.buffer.read(), "Standard input")
