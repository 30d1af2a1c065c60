"""Splits a Go template into literal text and the tokens of its actions, which are the parts inside `{{ }}`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from forecheck.text.chat.go.syntax import GoTemplateError

_WHITESPACE = " \t\r\n"
# A minus sign next to a delimiter trims the whitespace outside it.
_OPENING = re.compile(r"\{\{(?P<trim>-[ \t\r\n])?")
_CLOSING = re.compile(r"(?P<trim>[ \t\r\n]-)?\}\}")
_FIELD = r"\.[^\W\d]\w*"
_TOKEN = re.compile(
    rf"""(?P<space>[ \t\r\n])
    | (?P<symbol>:=|[=|(,])
    | (?:
        (?P<string>"(?:[^"\\\n]|\\.)*"|`[^`]*`)
        | (?P<number>[+-]?\.?[0-9][\w.]*(?:(?<=[eE])[+-][0-9]+)?)
        | (?P<path>\$\w*(?:{_FIELD})*|(?:{_FIELD})+|\.)
        | (?P<parenthesis>\)(?:{_FIELD})*)
        | (?P<word>\w+)
    ) (?=[ \t\r\n|),:=}}]|\Z)""",
    re.VERBOSE,
)
_ESCAPE = re.compile(rb"\\(x[0-9a-fA-F]{2}|[0-3][0-7]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|U0010[0-9a-fA-F]{4}|.)")
_SHORT_ESCAPES = dict(zip(b'abfnrtv\\"', b'\a\b\f\n\r\t\v\\"', strict=True))


class Token(NamedTuple):
    kind: str  # "text", "{{", "}}", "end of template", or the name of a group in `_TOKEN`
    text: str
    position: int


def tokenize(source: str) -> Iterator[Token]:
    position, trims_start = 0, False
    while True:
        opening = _OPENING.search(source, position)
        text = source[position : opening.start() if opening else None]
        text = text.lstrip(_WHITESPACE) if trims_start else text
        if text := text.rstrip(_WHITESPACE) if opening and opening["trim"] else text:
            yield Token("text", text, position)
        if not opening:
            yield Token("end of template", "", len(source))
            return
        if source.startswith("/*", position := opening.end()):
            end = source.find("*/", position + 2)
            if end < 0 or not (closing := _CLOSING.match(source, end + 2)):
                raise syntax_error(source, position, "a comment must end with */}}")
        else:
            yield Token("{{", "{{", opening.start())
            while not (closing := _CLOSING.match(source, position)):
                if not (found := _TOKEN.match(source, position)):
                    rest = source[position : position + 20]
                    raise syntax_error(source, position, f"cannot read {rest!r}" if rest else "an action has no }}")
                if found.lastgroup != "space":
                    yield Token(str(found.lastgroup), found[0], position)
                position = found.end()
            yield Token("}}", "}}", position)
        position, trims_start = closing.end(), bool(closing["trim"])


def unquote(literal: str) -> str:
    """The value of a string literal. Raises ValueError for an escape that Go does not have."""
    if literal.startswith("`"):
        return literal[1:-1].replace("\r", "")
    return _ESCAPE.sub(_escaped_bytes, literal[1:-1].encode()).decode(errors="replace")


def _escaped_bytes(found: re.Match[bytes]) -> bytes:
    escape = found[1]
    if len(escape) > 3:
        return chr(int(escape[1:], 16)).encode()
    if len(escape) == 3:
        return bytes([int(escape[1:], 16) if escape.startswith(b"x") else int(escape, 8)])
    if escape[0] not in _SHORT_ESCAPES:
        raise ValueError(escape)
    return bytes([_SHORT_ESCAPES[escape[0]]])


def syntax_error(source: str, position: int, reason: str) -> GoTemplateError:
    line = source.count("\n", 0, position) + 1
    return GoTemplateError(f"line {line}: {reason}")
