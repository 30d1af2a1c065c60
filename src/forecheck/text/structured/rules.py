"""Collects the rules of a grammar in llguidance's dialect of Lark."""

import itertools
import json
from collections.abc import Iterable

from forecheck.text.structured.markup import NAME, fixed_prefix, pattern_of

ANYTHING = "(?s:.*)"


class RuleSet:
    """A grammar under construction. Rules with equal bodies are defined once, and share a name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._numbers = itertools.count()

    def new_name(self) -> str:
        return f"r{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def add(self, body: str) -> str:
        return self._intern("rule", body)

    def terminal(self, body: str) -> str:
        """Names a greedy lexeme, which is as long as it can be."""
        return self._intern("terminal", body)

    def lazy(self, body: str) -> str:
        """Names a lazy lexeme, which ends as soon as it can."""
        return self._intern("lazy", body)

    def text(self) -> str:
        return "\n".join(self._lines)

    def _intern(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            name = self._names[kind, body] = self.new_name().upper() if kind == "terminal" else self.new_name()
            self.define(name + "[lazy]" * (kind == "lazy"), body)
        return self._names[kind, body]


def choice(bodies: Iterable[str]) -> str:
    return "(" + " | ".join(sorted(set(bodies))) + ")"


def lexeme(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def frame(text: str, name: str = "") -> str:
    """The lexeme for a frame: a literal, or a regex if the frame has placeholders."""
    text = text.replace(NAME, name)
    return lexeme(text) if fixed_prefix(text) == text else f"/{pattern_of(text)}/"


def series(item: str, separator: str, low: int, high: int | None) -> str:
    if high == 0:
        return '""'
    more = repeated(f"{separator} {item}", max(low - 1, 0), high and high - 1)
    return f"({item}{more}){'' if low else '?'}"


def repeated(body: str, low: int, high: int | None) -> str:
    return "" if high == 0 else f" ({body}){{{low},{'' if high is None else high}}}"
