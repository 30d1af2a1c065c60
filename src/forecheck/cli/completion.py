"""`forecheck completion`, and what it offers for a model."""

import rich_click as click
from click.shell_completion import CompletionItem, get_completion_class

import forecheck


@click.command(params=[click.RichArgument(["shell"], type=click.Choice(["bash", "zsh", "fish"]))])
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell's completion script. Use it as: eval "$(forecheck completion bash)"."""
    kind = get_completion_class(shell)
    assert kind
    print(kind(context.find_root().command, {}, "forecheck", "_FORECHECK_COMPLETE").source())


def models_and_files(context: click.Context, parameter: click.Parameter, begun: str) -> list[CompletionItem]:
    names = [model.name for model in forecheck.local_models() if model.name.lower().startswith(begun.lower())]
    return list(map(CompletionItem, names)) or [CompletionItem(begun, "file")]
