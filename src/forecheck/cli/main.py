"""Gathers the commands, and turns errors into short messages."""

import logging
import sys
from importlib import metadata
from typing import Annotated

import typer

from forecheck import ForecheckError
from forecheck.cli import bench, chat, generate, serve, terminal, verify
from forecheck.cli.groups import with_groups

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate.generate, chat.chat, serve.serve, bench.bench, verify.verify):
    app.command()(with_groups(terminal.ending_quietly(command)))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"forecheck {metadata.version('forecheck')}")
        raise typer.Exit


@app.callback()
def _forecheck(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Speculative decoding: the model's own output, sooner."""


def run() -> None:
    terminal.prepare_streams()
    logging.getLogger("forecheck").addHandler(terminal.Warnings())
    try:
        app(prog_name="forecheck")
    except ForecheckError as error:
        terminal.report(f"error: {error}")
        sys.exit(2)
