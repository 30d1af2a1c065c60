"""`forecheck completion`, and the completion of model names."""

import os
import re
from typing import Any

import rich_click as click
from click.shell_completion import BashComplete, CompletionItem, add_completion_class, get_completion_class

import forecheck


@add_completion_class
class _Bash(BashComplete):
    """Rejoins the words that bash splits at ":" and "=", so that a model's name keeps its tag."""

    def get_completion_args(self) -> tuple[list[str], str]:
        typed = os.environ["COMP_WORDS"].split("\n")[1 : int(os.environ["COMP_CWORD"]) + 1]
        *before, self._incomplete = re.sub(r"\n=(\n|$)", "\n", re.sub(r"\n:(\n|$)", ":", "\n".join(typed))).split("\n")
        return before, self._incomplete

    def format_completion(self, item: CompletionItem[Any]) -> str:
        return f"{item.type},{item.value[self._incomplete.rfind(':') + 1 :]}"


@click.command(params=[click.RichArgument(["shell"], type=click.Choice(["bash", "zsh", "fish"]))])
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell's completion script. Use it as: eval "$(forecheck completion bash)"."""
    kind = get_completion_class(shell)
    assert kind
    print(kind(context.find_root().command, {}, "forecheck", "_FORECHECK_COMPLETE").source())


def complete_model_name(context: click.Context, parameter: click.Parameter, incomplete: str) -> list[CompletionItem]:
    names = [model.name for model in forecheck.local_models() if model.name.lower().startswith(incomplete.lower())]
    return list(map(CompletionItem, names)) or [CompletionItem(incomplete, "file")]
