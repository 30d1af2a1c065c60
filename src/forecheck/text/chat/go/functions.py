"""Go's built-in template functions. Go measures and cuts a string by its bytes in UTF-8."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from forecheck.text.chat.go.syntax import GoTemplateError
from forecheck.text.chat.go.values import Map, Slice, Stringer, Struct, to_text, type_name

_BASIC_TYPES = (bool, int, float, str)
_VERB = re.compile(r"%(?P<left>-?)(?P<width>\*|[1-9][0-9]{0,5})?(?P<verb>[^a-zA-Z%]*.?)", re.DOTALL)
_MAX_WIDTH = 10**6  # Go's own limit
_VERB_TYPES = {"v": object, "s": str | Stringer, "d": int, "t": bool, "q": str}
_QUOTE_ESCAPES = dict(zip('\a\b\f\n\r\t\v\\"', 'abfnrtv\\"', strict=True))


def _equal(first: Any, other: Any, *others: Any) -> bool:
    """Whether `first` equals any of the others."""
    return _equal_pair(first, other) or any(_equal_pair(first, each) for each in others)


def _equal_pair(first: Any, second: Any) -> bool:
    if type(first) is type(second) and type(first) in _BASIC_TYPES:
        return bool(first == second)
    if first is None or second is None:
        return all(each is None or (isinstance(each, Slice) and each.is_nil) for each in (first, second))
    if isinstance(first, Struct) and isinstance(second, Struct):  # Ollama's messages are pointers.
        return first is second
    raise GoTemplateError(f"{type_name(first)} cannot be compared with {type_name(second)}")


def _less(first: Any, second: Any) -> bool:
    if type(first) is not type(second) or type(first) not in (int, float, str):
        raise GoTemplateError(f"{type_name(first)} cannot be ordered against {type_name(second)}")
    return bool(first < second)


def _length(value: Any) -> int:
    if not isinstance(value, str | Slice | Map):
        raise GoTemplateError(f"{type_name(value)} has no length")
    return len(_bytes(value) if isinstance(value, str) else value)


def _index(value: Any, *keys: Any) -> Any:
    for key in keys:
        if isinstance(value, Map) and isinstance(key, str):
            value = value.get(key)
        elif isinstance(value, str | Slice) and type(key) is int:
            if not 0 <= key < _length(value):
                raise GoTemplateError(f"the index {key} is out of range")
            value = (_bytes(value) if isinstance(value, str) else value)[key]
        else:
            raise GoTemplateError(f"{type_name(value)} cannot be indexed by {type_name(key)}")
    return value


def _slice(value: Any, start: Any = 0, stop: Any = None) -> str | Slice:
    if not isinstance(value, str | Slice):
        raise GoTemplateError(f"{type_name(value)} cannot be sliced")
    length = _length(value)
    stop = length if stop is None else stop
    if not (type(start) is int and type(stop) is int and 0 <= start <= stop <= length):
        raise GoTemplateError(f"the slice from {start!s:.20} to {stop!s:.20} is out of range")
    return _bytes(value)[start:stop].decode(errors="replace") if isinstance(value, str) else value.part(start, stop)


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


# The printing functions yield their text in pieces, so that the interpreter can stop one that grows too long.
def _print(*values: Any) -> Iterator[str]:
    for index, value in enumerate(values):
        if index and not isinstance(value, str) and not isinstance(values[index - 1], str):
            yield " "
        yield to_text(value)


def _println(*values: Any) -> Iterator[str]:
    for index, value in enumerate(values):
        yield " " * bool(index) + to_text(value)
    yield "\n"


def _printf(pattern: Any, *values: Any) -> Iterator[str]:
    """Where Go would write an error such as `%!d(string=a)` into the text, this raises it."""
    if not isinstance(pattern, str):
        raise GoTemplateError(f"printf needs a string first, not {type_name(pattern)}")
    remaining, position = list(reversed(values)), 0

    def take(verb: str, kind: Any) -> Any:
        if not remaining:
            raise GoTemplateError(f"printf has no value for {verb}")
        if not isinstance(value := remaining.pop(), kind) or (kind is int and isinstance(value, bool)):
            raise GoTemplateError(f"printf's {verb} does not take {type_name(value)}")
        return value

    for found in _VERB.finditer(pattern):
        yield pattern[position : found.start()]
        position, verb = found.end(), found["verb"]
        if found[0] == "%%":
            yield "%"
            continue
        if verb not in _VERB_TYPES:
            raise GoTemplateError(f"printf's {found[0]:.20} is not supported")
        width = take(found[0], int) if found["width"] == "*" else int(found["width"] or 0)
        if abs(width) > _MAX_WIDTH:
            raise GoTemplateError(f"printf's width {width} is too large")
        # Go would pad each element of a list, a map or a struct.
        kind = str | int | float | Stringer if width and verb == "v" else _VERB_TYPES[verb]
        text = (_quote if verb == "q" else to_text)(take(found[0], kind))
        yield text.ljust(abs(width)) if found["left"] or width < 0 else text.rjust(width)
    if remaining:
        raise GoTemplateError(f"printf has more values than {pattern!r:.40} uses")
    yield pattern[position:]


def _quote(text: str) -> str:
    def escaped(character: str) -> str:
        if character in _QUOTE_ESCAPES:
            return "\\" + _QUOTE_ESCAPES[character]
        if character.isprintable():
            return character
        code = ord(character)
        return f"\\x{code:02x}" if code < 0x80 else f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"

    return '"' + text.translate({ord(character): escaped(character) for character in set(text)}) + '"'


# The interpreter evaluates these itself, since they stop at the first argument that decides the result.
SHORT_CIRCUITS = ("and", "or")
BUILTINS: dict[str, Callable[..., Any]] = {
    "not": lambda value: not value,
    "eq": _equal,
    "ne": lambda first, second: not _equal_pair(first, second),
    "lt": _less,
    "le": lambda first, second: not _less(second, first),
    "gt": lambda first, second: _less(second, first),
    "ge": lambda first, second: not _less(first, second),
    "len": _length,
    "index": _index,
    "slice": _slice,
    "print": _print,
    "println": _println,
    "printf": _printf,
}
