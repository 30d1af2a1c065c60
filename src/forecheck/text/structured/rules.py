"""Collects the rules of a grammar in llguidance's dialect of Lark."""

import itertools
import json
from collections.abc import Iterable

from forecheck.text.structured.markup import NAME, fixed_start, pattern_of

ANYTHING = "(?s:.*)"


class Rules:
    """Bodies that are alike share a name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._numbers = itertools.count()

    def new_name(self) -> str:
        return f"r{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def add(self, body: str) -> str:
        return self._shared("rule", body)

    def terminal(self, body: str) -> str:
        """One lexeme, which is as long as it can be."""
        return self._shared("terminal", body)

    def lazy(self, body: str) -> str:
        """One lexeme, which ends as soon as it can."""
        return self._shared("lazy", body)

    def text(self) -> str:
        return "\n".join(self._lines)

    def _shared(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            name = self._names[kind, body] = self.new_name().upper() if kind == "terminal" else self.new_name()
            self.define(name + "[lazy]" * (kind == "lazy"), body)
        return self._names[kind, body]


def choice(bodies: Iterable[str]) -> str:
    return "(" + " | ".join(sorted(set(bodies))) + ")"


def lexeme(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def frame(text: str, name: str = "") -> str:
    """The lexeme for text around a call, some of which may vary."""
    text = text.replace(NAME, name)
    return lexeme(text) if fixed_start(text) == text else f"/{pattern_of(text)}/"
