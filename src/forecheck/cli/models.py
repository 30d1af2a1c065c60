"""`forecheck pull` and `forecheck list`."""

import json

import rich_click as click

import forecheck
from forecheck import OptionError, PulledModel
from forecheck.cli.completion import complete_model_name
from forecheck.cli.flags import DRAFT, JSON, MODEL_HELP, command, flag, read_draft
from forecheck.cli.terminal import eprint, escape_controls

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
        print(f"It needs {_size(pulled.memory_bytes)} of memory for {pulled.memory_context:,} tokens.", flush=True)


def pulled_line(pulled: PulledModel) -> str:
    draft = f"draft {pulled.draft}" if pulled.draft else "no draft model"
    return f"{pulled.model} is ready, with {draft}. {pulled.draft_note or ''}".rstrip()


@command(JSON, name="list")
def list_models(as_json: bool) -> None:
    """List the models in the Hugging Face cache and in Ollama's store."""
    models = forecheck.local_models()
    if as_json:
        fields = ("name", "store", "size_bytes", "runs_as", "note")
        print(json.dumps({"models": [{name: getattr(each, name) for name in fields} for each in models]}))
        return
    if not models:
        eprint("There are no models here yet. Get one with: forecheck pull HuggingFaceTB/SmolLM2-1.7B-Instruct")
        return
    # Rows are printed as they are checked, and a name is never cut, since it is there to be copied.
    width = max(len(escape_controls(each.name)) for each in models)
    print(f"{'NAME':{width}}  {'SIZE':>8}  STORE   RUNS")
    for each in models:
        size = _size(each.size_bytes)
        runs = _RUNS_AS_LABELS[each.runs_as] + (f": {each.note}" if each.runs_as is None else "")
        print(escape_controls(f"{escape_controls(each.name):{width}}  {size:>8}  {each.store:6}  {runs}"), flush=True)


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
