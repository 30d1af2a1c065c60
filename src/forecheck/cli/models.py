"""`forecheck pull`, `list` and `rm`."""

import json
import sys

import rich_click as click

import forecheck
from forecheck import OptionError, PulledModel
from forecheck.cli.completion import complete_model_name
from forecheck.cli.flags import DRAFT, JSON, MODEL_HELP, command, flag, model_argument, read_draft
from forecheck.cli.terminal import as_cell, eprint, escape_controls, size_text

_RUNS_AS_LABELS = {"native": "natively", "torch": "on PyTorch", "head": "as a draft head", None: "no"}


@command(
    click.RichArgument(["names"], nargs=-1, metavar="MODEL...", help=MODEL_HELP, shell_complete=complete_model_name),
    flag("--model -m", str, "As the argument.", multiple=True, hidden=True),
    DRAFT,
)
def pull(names: tuple[str, ...], model: tuple[str, ...], draft: str) -> None:
    """Download or update a model and its draft model. An interrupted download resumes."""
    if not names + model:
        raise OptionError("Name a model, as in: forecheck pull HuggingFaceTB/SmolLM2-1.7B-Instruct")
    for name in names + model:
        pulled = forecheck.pull(name, read_draft(draft))
        print(escape_controls(pulled_line(pulled)))
        print(f"It needs {size_text(pulled.memory_bytes)} of memory for {pulled.memory_context:,} tokens.", flush=True)


def pulled_line(pulled: PulledModel) -> str:
    if pulled.model_info.task != "generate":
        return f"{pulled.model} is ready to {pulled.model_info.task}."
    draft = f"draft {pulled.draft}" if pulled.draft else "no draft model"
    return f"{pulled.model} is ready, with {draft}. {pulled.draft_note or ''}".rstrip()


@command(JSON, name="list")
def list_models(as_json: bool) -> None:
    """List the models in the Hugging Face cache, in Forecheck's store and in Ollama's."""
    models = forecheck.local_models()
    if as_json:
        fields = ("name", "store", "size_bytes", "runs_as", "note")
        print(json.dumps({"models": [{name: getattr(each, name) for name in fields} for each in models]}))
        return
    if not models:
        eprint("There are no models here yet. Get one with: forecheck pull HuggingFaceTB/SmolLM2-1.7B-Instruct")
        return
    # Rows are printed as they are checked, and a name is never cut, since it is there to be copied.
    width = max(len(as_cell(each.name)) for each in models)
    print(f"{'NAME':{width}}  {'SIZE':>8}  STORE      RUNS")
    for each in models:
        size = size_text(each.size_bytes)
        runs = _RUNS_AS_LABELS[each.runs_as] + (f": {each.note}" if each.runs_as is None else "")
        print(escape_controls(f"{as_cell(each.name):{width}}  {size:>8}  {each.store:9}  {runs}"), flush=True)


@command(
    model_argument("names", "A name that `list` shows, or the end of one.", nargs=-1),
    flag("--yes -y", bool, "Do not ask first."),
)
def rm(names: tuple[str, ...], yes: bool) -> None:
    """Delete local models, after saying what will go. Ollama's store is never changed."""
    models = {model.name: model for model in map(forecheck.local_model, names)}
    # Any refusal comes before the first deletion.
    plans = {name: model.files_to_remove() for name, model in models.items()}
    for name, files in plans.items():
        eprint(f"Removing {as_cell(name)} deletes {size_text(sum(files.values()))}:")
        for path in files:
            eprint(f"  {as_cell(str(path))}")
    if len(models) > 1:
        eprint("Any file that only these models share goes too.")
    if not (yes or _confirms()):
        eprint("Nothing was deleted.")
        sys.exit(1)
    for name, model in models.items():
        model.remove()
        print(f"Removed {as_cell(name)}.", flush=True)


def _confirms() -> bool:
    if not sys.stdin.isatty():
        raise OptionError("Nothing was deleted, since there is no terminal to ask on. Add --yes.")
    print("Delete? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
