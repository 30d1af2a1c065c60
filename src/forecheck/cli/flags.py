"""The flags that several commands share. Their values are checked by the engine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from forecheck import Engine, OptionError
from forecheck.cli import structure, terminal
from forecheck.files import read_text


def _flag(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


Json = Annotated[bool, typer.Option("--json", help="Write one JSON object to standard output.")]
Raw = Annotated[bool, typer.Option("--raw", help="Do not apply the model's chat template.")]
Prompts = Annotated[
    Path | None,
    typer.Option(help="One prompt a line, as text or JSON. Default: a built-in set."),
]
Threshold = Annotated[float | None, _flag("Speculation", "Keep guesses at least this likely, relative to the best.")]


@dataclass
class ModelFlags:
    model: Annotated[str, _flag("Model", "A Hub id, a folder, a GGUF file or hub/repo:file.gguf.", "--model", "-m")]
    draft: Annotated[str, _flag("Model", "auto, none (lookup only), or a small model.")] = "auto"
    weights: Annotated[
        str | None, _flag("Model", "q8_0 (default), q5_0, q4_0, or on either backend bf16, f16 or f32.")
    ] = None
    backend: Annotated[str, _flag("Model", "auto, native or torch.")] = "auto"
    device: Annotated[str | None, _flag("Model", "cpu, cuda, cuda:N or mps. Default: the best there is.")] = None
    threads: Annotated[int | None, _flag("Model", "Default: one for each usable core.")] = None
    context: Annotated[int | None, _flag("Model", "Most tokens in prompt and answer. Default: the model's.")] = None

    def load(self) -> Engine:
        arguments = dict(vars(self), draft=None if self.draft.lower() == "none" else self.draft)
        engine = Engine(**cast(dict[str, Any], arguments))
        terminal.report(terminal.load_line(engine.info))
        return engine


@dataclass
class AnswerFlags:
    max_tokens: Annotated[int | None, _flag("Ending", "Default: up to the end of the context.")] = None
    stop: Annotated[list[str] | None, _flag("Ending", "End before this text. May be repeated.")] = None
    ignore_eos: Annotated[bool, _flag("Ending", "Go on past end tokens.", "--ignore-eos")] = False
    temperature: Annotated[float | None, _flag("Sampling", "0 is greedy. Default: the model's, or 1.")] = None
    top_k: Annotated[int | None, _flag("Sampling", "Keep this many tokens. 0 is no limit.")] = None
    top_p: Annotated[float | None, _flag("Sampling", "Keep the best tokens up to this probability.")] = None
    min_p: Annotated[float | None, _flag("Sampling", "Drop tokens below this share of the best.")] = None
    seed: Annotated[int | None, _flag("Sampling", "Makes the text repeatable.")] = None
    repetition_penalty: Annotated[float | None, _flag("Sampling", "1 is none.")] = None
    frequency_penalty: Annotated[float | None, _flag("Sampling", "From -2 to 2.")] = None
    presence_penalty: Annotated[float | None, _flag("Sampling", "From -2 to 2.")] = None
    logit_bias: Annotated[list[str] | None, _flag("Sampling", "May be repeated.", metavar="ID=BIAS")] = None
    speculation: Annotated[str, _flag("Speculation", "auto, off, or a fixed length.")] = "auto"
    accept: Annotated[str | None, _flag("Speculation", "match (default), rejection, or threshold (lossy).")] = None
    threshold: Threshold = None
    prediction: Annotated[Path | None, _flag("Speculation", "A file that the answer should resemble.")] = None
    json_schema: Annotated[Path | None, _flag("Structure", "A file with a JSON schema that the answer must fit.")] = (
        None
    )
    template_option: Annotated[
        list[str] | None, _flag("Structure", "A variable of the chat template. May be repeated.", metavar="NAME=VALUE")
    ] = None

    def options(self) -> dict[str, Any]:
        """As `Engine.generate` takes them."""
        is_length = self.speculation.isdecimal() and len(self.speculation) < 10
        flags = vars(self).copy()
        template_options = dict(map(structure.parse_template_option, flags.pop("template_option") or ()))
        return flags | {
            "logit_bias": dict(map(_parse_bias, self.logit_bias or ())),
            "speculation": int(self.speculation) if is_length else self.speculation,
            "prediction": read_text(self.prediction) if self.prediction else None,
            "json_schema": structure.read_schema(self.json_schema) if self.json_schema else None,
            "template_options": template_options,
        }


@dataclass
class ToolFlags:
    tools: Annotated[Path | None, _flag("Structure", "A JSON file with a list of tools, in OpenAI's shape.")] = None
    tool_choice: Annotated[str, _flag("Structure", "auto, none, required, or a tool's name.")] = "auto"
    parallel_tool_calls: Annotated[bool, _flag("Structure", "Allow several calls in one answer.")] = True

    def options(self) -> dict[str, Any]:
        return {
            "tools": structure.read_tools(self.tools) if self.tools else None,
            "tool_choice": structure.parse_tool_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
        }


@dataclass
class DisplayFlags:
    show_speculation: Annotated[
        bool, _flag("Speculation", "Colour each token by who guessed it.", "--show-speculation")
    ] = False
    show_discarded: Annotated[
        bool, _flag("Speculation", "Colour tokens, and show wrong guesses too.", "--show-discarded")
    ] = False


def _parse_bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise OptionError(f"--logit-bias takes a token id and a number, as in 42=-5, not {text!r}.") from None
