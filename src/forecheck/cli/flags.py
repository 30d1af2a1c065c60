"""The flags that several commands share. Their values are checked by the engine."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import rich_click as click

from forecheck import Engine, OptionError, Options
from forecheck.bench.prompts import FORMATS
from forecheck.cli import structured_output, terminal
from forecheck.cli.completion import complete_model_name
from forecheck.files import read_text, read_verbatim

FlagValues = Mapping[str, Any]
FILE = click.Path(path_type=Path)


def flag(names: str, kind: Any, text: str, panel: str | None = None, **settings: Any) -> click.Option:
    is_flag = kind is bool or None  # With is_flag=False, click would make the value optional.
    return click.RichOption(
        names.split(), type=kind, is_flag=is_flag, help=text, panel=panel, show_default=True, **settings
    )


def command(*parameters: click.Parameter, name: str | None = None) -> Callable[[Callable[..., None]], click.Command]:
    """A decorator that makes a command of a function, which gets each flag's value as a keyword argument."""
    return lambda function: click.command(name, params=list(parameters))(terminal.exit_without_traceback(function))


def shared_lookup(default: bool) -> click.Option:
    """The --shared-lookup flag. A server turns it off by default, since answers would leak between clients."""
    return flag("--shared-lookup/--no-shared-lookup", bool, "Guess from earlier answers too.", "Model", default=default)


def _none_if(sentinel: int) -> Callable[[click.Context, click.Parameter, int | None], int | None]:
    """A callback that turns llama.cpp's spelling of a default, as in `-t -1`, into None."""
    return lambda context, parameter, value: None if value == sentinel else value


def _flags_from_options() -> Iterator[click.Option]:
    for name, hint in Options.__annotations__.items():
        if hasattr(hint, "__metadata__"):
            kind, option = get_args(hint)
            names = "--temperature --temp" if name == "temperature" else "--" + name.replace("_", "-")
            yield flag(names, get_args(kind)[0], option.help, option.topic)


JSON = flag("--json as_json", bool, "Write one JSON object to standard output.")
RAW = flag("--raw", bool, "Do not apply the model's chat template.")
SYSTEM = flag("--system", str, "A system message.")
PROMPTS = flag("--prompts", FILE, "A file of prompts, as text, JSON or a table. Default: a built-in set.")
PROMPTS_FORMAT = flag("--prompts-format", click.Choice(FORMATS), "How to read --prompts.", default="auto")
THRESHOLD = flag("--threshold", float, "Keep guesses at least this likely, relative to the best.", "Speculation")
MODEL_HELP = "A Hub id or address, owner/repo:Q4_K_M, a folder, a GGUF file, or a name of Ollama's."
DRAFT = flag(
    "--draft",
    str,
    "auto, none (lookup only), a small model, or a draft head.",
    "Model",
    default="auto",
    shell_complete=complete_model_name,
)
LOADING_FLAGS = [
    DRAFT,
    flag("--weights", str, "q8_0 (default), q5_0, q4_0, or on either backend bf16, f16 or f32.", "Model"),
    flag("--backend", str, "auto, native or torch.", "Model", default="auto"),
    flag("--device", str, "cpu, cuda, cuda:N or mps. Default: the best there is.", "Model"),
    flag("--threads -t", int, "Default: one for each usable core.", "Model", callback=_none_if(-1)),
    flag(
        "--context --ctx-size -c context",
        int,
        "Most tokens in prompt and answer. Default: the model's.",
        "Model",
        callback=_none_if(0),
    ),
    flag("--chat-template", FILE, "A Jinja file or a tokenizer_config.json, in place of the model's.", "Model"),
    flag("--kv-cache-dtype", str, "f16 (default), or int8, which halves the cache.", "Model"),
]
MODEL_FLAGS = [
    flag("--model -m", str, MODEL_HELP, "Model", required=True, shell_complete=complete_model_name),
    *LOADING_FLAGS,
    shared_lookup(True),
]
# `bench` and `verify` lack these flags, because they empty the cache.
PROMPT_CACHE_FLAGS = [
    flag("--prompt-cache", str, "A folder in which prompts stay cached after a restart.", "Model", metavar="PATH"),
    flag("--prompt-cache-gb", float, "The most that they take there.", "Model", default=10),
]
TEMPLATE_OPTION = flag(
    "--template-option",
    str,
    "A variable of the chat template. May be repeated.",
    "Structure",
    multiple=True,
    metavar="NAME=VALUE",
)
SAMPLING_FLAGS = [
    flag("--stop", str, "End before this text. May be repeated.", "Ending", multiple=True),
    *_flags_from_options(),
    flag("--logit-bias", str, "May be repeated.", "Sampling", multiple=True, metavar="ID=BIAS"),
    flag("--speculation", str, "auto, off, or a fixed length.", "Speculation", default="auto"),
]
GENERATION_FLAGS = [
    *SAMPLING_FLAGS,
    flag("--accept", str, "match (default), rejection, or threshold (lossy).", "Speculation"),
    THRESHOLD,
    flag("--prediction", FILE, "A file that the answer should resemble.", "Speculation"),
    flag("--show-speculation", bool, "Colour each token by who guessed it.", "Speculation"),
    flag("--show-discarded", bool, "Colour tokens, and show wrong guesses too.", "Speculation"),
    flag(
        "--json-schema", str, "A JSON schema that the answer must fit, or its file.", "Structure", metavar="JSON|PATH"
    ),
    flag("--grammar-file grammar", FILE, "A file with a GBNF grammar that the answer must fit.", "Structure"),
    TEMPLATE_OPTION,
]
TOOL_FLAGS = [
    flag("--tools", FILE, "A JSON file with a list of tools, in OpenAI's shape.", "Structure"),
    flag("--tool-choice", str, "auto, none, required, or a tool's name.", "Structure", default="auto"),
    flag(
        "--parallel-tool-calls/--no-parallel-tool-calls",
        bool,
        "Allow several calls in one answer.",
        "Structure",
        default=True,
    ),
]


def load_engine(values: FlagValues, cache_gb: float | None = None) -> Engine:
    """Loads the engine that `MODEL_FLAGS` and any `PROMPT_CACHE_FLAGS` describe, and prints the load line."""
    arguments = {
        each.name: values[each.name]
        for each in (*MODEL_FLAGS, *PROMPT_CACHE_FLAGS)
        if each.name and each.name in values
    }
    arguments["draft"] = read_draft(values["draft"])
    if values["chat_template"]:
        arguments["chat_template"] = read_text(values["chat_template"], OptionError)
    engine = Engine(**arguments, cache_gb=cache_gb)
    terminal.eprint(terminal.load_line(engine.info))
    return engine


def read_draft(name: str) -> str | None:
    return None if name.lower() == "none" else name


def read_options(values: FlagValues) -> dict[str, Any]:
    """The values of `GENERATION_FLAGS` and any `TOOL_FLAGS`, as options of `Engine.generate`."""
    options = {
        name: value for name, value in values.items() if name in Options.__optional_keys__ and value not in (None, ())
    }
    options |= {name: read(options[name]) for name, read in _FLAG_PARSERS.items() if name in options}
    return options | {"template_options": dict(map(structured_output.parse_template_option, values["template_option"]))}


def _parse_bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise OptionError(f"--logit-bias takes a token id and a number, as in 42=-5, not {text!r}.") from None


_FLAG_PARSERS: dict[str, Callable[[Any], object]] = {
    "logit_bias": lambda texts: dict(map(_parse_bias, texts)),
    "speculation": lambda text: int(text) if text.isdecimal() and len(text) < 10 else text,
    "prediction": read_verbatim,
    "grammar": lambda path: read_text(path, OptionError),
    "json_schema": structured_output.read_schema,
    "tools": structured_output.read_tools,
    "tool_choice": structured_output.parse_tool_choice,
}
