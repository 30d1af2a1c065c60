"""Renders a model's chat template as transformers does, in a sandbox."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedEnvironment

from forecheck.errors import ModelError, OptionError, PromptError
from forecheck.text.chat.named import template_source


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._named_tokens = named_tokens
        # transformers forbids this, and llama.cpp allows it. Kimi K2's templates keep their calls' ids in a list.
        self._changes_lists = bool(re.search(r"\.(append|pop)\(", source))

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[object],
        options: Mapping[str, Any],
        opens_turn: bool = True,
    ) -> str:
        """The conversation, and with `opens_turn` the start of the assistant's answer."""
        template = self._template
        own = {"messages": messages, "tools": tools or None, "add_generation_prompt": opens_turn, **self._named_tokens}
        for name in options.keys() & own.keys():
            message = f"template_options cannot set {name!r}, which the engine sets itself."
            raise OptionError(message, param="template_options")
        try:
            variables = {"documents": None, **options, **own}
            return template.render(deepcopy(variables) if self._changes_lists else variables)
        except Exception as cause:  # A template is a program, and may fail as any program does.
            raise PromptError(f"The model's chat template refuses these messages: {cause}") from None

    @cached_property
    def _template(self) -> jinja2.Template:
        """Compiled on first use, so that a model with a broken template still completes text."""
        environment = (SandboxedEnvironment if self._changes_lists else ImmutableSandboxedEnvironment)(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
        try:
            return environment.from_string(template_source(self.source))
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as cause:
            raise ModelError(
                f"The model's chat template is broken at line {getattr(cause, 'lineno', 1)} ({cause}). "
                "Pass the prompt as a string, or use --raw."
            ) from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    if isinstance(value, Iterator):  # `map` gives one, which llama.cpp takes for a list.
        value = list(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
