"""`forecheck embed`."""

import json
import sys
from pathlib import Path
from typing import Any

import rich_click as click

from forecheck import Engine, PromptError
from forecheck.cli import flags, standard_input, terminal
from forecheck.cli.flags import command, flag
from forecheck.files import with_line_feeds

_LOADING_FLAGS = [each for each in flags.LOADING_FLAGS if each.name in ("weights", "threads", "context")]


@command(
    click.RichArgument(["texts"], nargs=-1, metavar="[TEXT]...", help="The texts. Default: standard input."),
    flag("--file files", flags.FILE, "Embed the text in this file.", multiple=True),
    flag("--lines", bool, "Embed each line of the files or of standard input by itself, leaving out blank ones."),
    flag("--prompt-name", str, "Put the model's prefix of this name, such as query, before each text."),
    flag("--dimensions", int, "Keep only so many leading dimensions."),
    flag("--truncate", bool, "Cut a text that is too long for the model, in place of an error."),
    flags.model(),
    *_LOADING_FLAGS,
)
def embed(model: str, texts: tuple[str, ...], files: tuple[Path, ...], lines: bool, **values: Any) -> None:
    """Print each text's embedding as a JSON array, one to a line."""
    if not texts and not files and not sys.stdin.isatty():
        files = (standard_input.PATH,)
    contents = [with_line_feeds(standard_input.read(file)).rstrip("\n") for file in files]
    if lines:
        contents = [line for content in contents for line in content.split("\n") if line.strip()]
    if not any(inputs := [*texts, *contents]):
        raise PromptError("There is no text. Give it as an argument, with --file, or on standard input.")
    engine = Engine(model, None, **{str(each.name): values.pop(str(each.name)) for each in _LOADING_FLAGS})
    terminal.eprint(terminal.load_line(engine.info))
    result = engine.embed(inputs, **values)
    for vector in result.vectors:
        print(json.dumps(vector.tolist()))
    if result.truncated:
        terminal.eprint(f"{len(result.truncated)} of {len(inputs)} texts were cut to {engine.info.context} tokens.")
