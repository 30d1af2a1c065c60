"""Parses a schema's `pattern`, a JavaScript regex, and rewrites it for llguidance and for Python.

A grammar sees a string as it is spelled, where one character may be an escape. So each set of characters in a pattern
is worked out here, and the caller says how to write it.
"""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

Ranges = tuple[tuple[int, int], ...]  # sorted, inclusive ranges of code points

EVERY_CHARACTER: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))
MATCH_SECONDS = 1.0
_MAX_UNROLLED = 100_000

_HEX = "[0-9a-fA-F]"
_PAIR = rf"\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_ESCAPE = rf"{_PAIR}|\\(?:[uxpP]\{{[^}}]*\}}|u{_HEX}{{4}}|x{_HEX}{{2}}|c[A-Za-z]|[pP][A-Z]|k<\w+>|.)"
_MEMBER = rf"\[:\w+:\]|{_ESCAPE}|[^\\]"
_CLASS = rf"\[\^\](?!\])|\[\^?+\]?+(?:(?!\])(?:{_MEMBER}))*+\]"
_OPENING = r"\((?:\?(?:<?[=!]|P?<\w+>|[a-zA-Z-]*[:)]))?"
_REPEAT = r"(?:[*+?]|\{\d+(?:,\d*)?\})\??"
_PIECE = re.compile(rf"(?s)(?P<syntax>{_OPENING}|{_REPEAT}|[)|^$]|\\[AbBzZ1-9]|\\k<\w+>)|{_CLASS}|{_ESCAPE}|.")
_SPAN = re.compile(rf"(?s)({_MEMBER})(?:-({_MEMBER}))?")
_ANCHORS = {r"\A": "^", r"\z": "$", r"\Z": "$"}
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "b": 8, "0": 0}
_SHORTHANDS = {
    "d": "[0-9]",
    "w": "[0-9A-Z_a-z]",
    "s": r"[\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff]",
}


class _Item(NamedTuple):
    atom: "str | list[list[_Item]]"  # an anchor, a written set of characters, or a group's alternatives
    repeat: str = ""


@lru_cache(1 << 10)
def to_full_match(pattern: str, write: Callable[[Ranges], str]) -> str:
    """An llguidance regex for the strings in which `pattern` is found. Raises ValueError if there is none."""
    groups: list[list[list[_Item]]] = [[[]]]
    for piece in _split_pattern(pattern):
        items = groups[-1][-1]
        if not isinstance(piece, str):
            items.append(_Item(write(piece)))
        elif piece in ("^", "$"):
            items.append(_Item(piece))
        elif piece == "|":
            groups[-1].append([])
        elif re.fullmatch(r"\((\?(:|P?<\w+>))?", piece) and len(groups) < 50:
            items.append(_Item(group := [list[_Item]()]))
            groups.append(group)
        elif piece == ")" and len(groups) > 1:
            groups.pop()
        elif re.fullmatch(_REPEAT, piece) and items and not items[-1].repeat:
            items[-1] = _Item(items[-1].atom, piece[0] + piece[1:].removesuffix("?"))
        else:
            raise ValueError(f"{piece} cannot be enforced")
    if len(groups) > 1:
        raise ValueError("a group is not closed")
    anything = write(EVERY_CHARACTER) + "*"
    return _write_group(groups[0], anything, anything)


def _write_group(alternatives: list[list[_Item]], before: str | None, after: str | None) -> str:
    """Writes a group as a regex. `before` and `after` match unanchored text around it, and are None mid-match."""

    def sequence(items: list[_Item]) -> str:
        start, end = before, after
        while start is not None and items[:1] == [_Item("^")]:
            start, items = "", items[1:]
        while end is not None and items[-1:] == [_Item("$")]:
            end, items = "", items[:-1]
        last = len(items) - 1
        parts = [one(item, start if i == 0 else None, end if i == last else None) for i, item in enumerate(items)]
        return "".join(parts) if parts else start or end or ""

    def one(item: _Item, start: str | None, end: str | None) -> str:
        atom, repeat = item
        if atom in ("^", "$"):
            raise ValueError(f"{atom} is in the middle")
        if not isinstance(atom, str) and repeat in ("", "?"):
            return f"(?:{_write_group([*atom, []] if repeat else atom, start, end)})"
        body = atom if isinstance(atom, str) else f"(?:{_write_group(atom, None, None)})"
        return (start or "") + body + repeat + (end or "")

    return "|".join(map(sequence, alternatives))


def search_pattern(pattern: str, text: str, seconds: float = MATCH_SECONDS) -> bool:
    """Searches `text`. Raises ValueError for a bad pattern, and TimeoutError for one that backtracks too long."""
    import regex

    try:
        return bool(regex.search(_for_python(pattern), text, timeout=seconds))
    except (regex.error, RecursionError, OverflowError) as cause:
        raise ValueError(cause) from None


@lru_cache(1 << 8)
def _for_python(pattern: str) -> str:
    def written(piece: str | Ranges) -> str:
        if not isinstance(piece, str):
            return "[" + "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in piece) + "]" if piece else "(?!)"
        return {"$": r"\Z"}.get(piece) or re.sub(r"\\k<(\w+)>", r"(?P=\1)", piece)

    pieces = _split_pattern(pattern)
    if _unrolled_size(pieces) > _MAX_UNROLLED:
        raise ValueError("it repeats too often")
    return "".join(map(written, pieces))


def _unrolled_size(pieces: list[str | Ranges]) -> int:
    """The pattern's size with its repeats unrolled, as the regex package does in compiling, under no timeout."""
    groups, last = [0], 0  # the sizes of the open groups, and of what a repeat would apply to
    for piece in pieces:
        if not isinstance(piece, str):
            groups[-1] += (last := 1)
        elif piece[0] == "(":
            groups.append(0)
        elif piece == ")" and len(groups) > 1:
            last = groups.pop()
            groups[-1] += last
        elif count := re.match(r"\{(\d+)", piece):
            groups[-1] += last * max(0, int(count[1]) - 1)
    return sum(groups)


def _split_pattern(pattern: str) -> list[str | Ranges]:
    flags = found[1] if (found := re.match(r"\(\?([isu]+)\)", pattern)) else ""
    return [
        _ANCHORS.get(piece[0], piece[0]) if piece["syntax"] else _characters(piece[0], flags)
        for piece in _PIECE.finditer(pattern, found.end() if found else 0)
    ]


@lru_cache(1 << 12)
def _characters(atom: str, flags: str = "") -> Ranges:
    if atom == ".":
        return EVERY_CHARACTER if "s" in flags else subtract(EVERY_CHARACTER, ((10, 10),))
    if atom in ("[", "\\"):
        raise ValueError(f"{atom} is not closed")
    is_negated, spans = atom.startswith("[^"), list[tuple[int, int]]()
    for first, last in _SPAN.findall(atom[1 + is_negated : -1]) if atom[0] == "[" else [(atom, "")]:
        low, high = _class_member(first), _class_member(last or first)
        if isinstance(low, int) and isinstance(high, int):
            if low > high:
                raise ValueError(f"the range {first}-{last} is empty")
            spans.append((low, high))
        else:  # Beside a shorthand, as in [\w-.], a hyphen stands for itself.
            for each in (low, ord("-"), high) if last else (low,):
                spans += [(each, each)] if isinstance(each, int) else each
    if "i" in flags:
        letters = "".join(chr(code) for low, high in spans for code in range(low, min(high, 0x24FF) + 1))
        spans += [(ord(other), ord(other)) for letter in letters if len(other := letter.swapcase()) == 1]
    others = subtract(EVERY_CHARACTER, spans)
    return others if is_negated else subtract(EVERY_CHARACTER, others)


def _class_member(text: str) -> int | Ranges:
    """One character's code point, or the set that a shorthand stands for."""
    if len(text) == 1:
        return ord(text)
    letter = text[1]
    if letter.lower() in _SHORTHANDS:
        own = _characters(_SHORTHANDS[letter.lower()])
        return own if letter.islower() else subtract(EVERY_CHARACTER, own)
    if letter in "pP" or text[0] == "[":
        return _unicode_property(f"(?a)[{text}]" if text[0] == "[" else text)
    if re.fullmatch(_PAIR, text):
        return ord(bytes.fromhex(text.replace("\\u", "")).decode("utf-16-be"))
    if len(text) > 2:
        return ord(text[2]) % 32 if letter == "c" else int(text[2:].strip("{}"), 16)
    if letter.isalnum() and letter not in _CONTROLS:
        raise ValueError(f"{text} is no escape")
    return _CONTROLS.get(letter, ord(letter))


@lru_cache(1 << 6)
def _unicode_property(atom: str) -> Ranges:
    """The characters with a Unicode property, such as `\\p{L}`."""
    import regex

    characters = np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    try:
        return tuple((run.start(), run.end() - 1) for run in regex.finditer(atom + "+", characters))
    except regex.error as cause:
        raise ValueError(cause) from None


def subtract(ranges: Ranges, taken: Iterable[tuple[int, int]]) -> Ranges:
    kept, holes = [], sorted(taken, reverse=True)
    for low, high in ranges:
        while holes and holes[-1][0] <= high:
            start, end = holes[-1]
            if start > low:
                kept.append((low, start - 1))
            low = max(low, end + 1)
            if end > high:
                break
            holes.pop()
        if low <= high:
            kept.append((low, high))
    return tuple(kept)


def clip(ranges: Ranges, low: int, high: int) -> Ranges:
    return tuple((max(start, low), min(end, high)) for start, end in ranges if start <= high and end >= low)


def character_class(ranges: Ranges) -> str:
    """An llguidance regex for one of these characters, with no JSON escapes."""

    def character(code: int) -> str:
        return chr(code) if code < 0x80 and chr(code).isalnum() else f"\\x{{{code:x}}}"

    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return character(ranges[0][0])
    spans = (character(low) + f"-{character(high)}" * (high > low) for low, high in ranges)
    return f"[{''.join(spans)}]" if ranges else r"[^\s\S]"


@lru_cache(1 << 12)
def numerals(ranges: Ranges, width: int, base: int) -> str:
    """A regex for the numbers in `ranges`, written with `width` digits of either case."""
    if not width:
        return ""
    step, by_rest = base ** (width - 1), dict[Ranges, str]()
    for digit in range(ranges[0][0] // step, ranges[-1][1] // step + 1):
        start = digit * step
        if rest := tuple((low - start, high - start) for low, high in clip(ranges, start, start + step - 1)):
            by_rest[rest] = by_rest.get(rest, "") + (f"{digit:x}{digit:X}" if digit > 9 else str(digit))
    ways = [_digits(first) + numerals(rest, width - 1, base) for rest, first in by_rest.items()]
    return ways[0] if len(ways) == 1 else f"(?:{'|'.join(ways)})"


def _digits(digits: str) -> str:
    short = digits.replace("0123456789", "0-9").replace("aAbBcCdDeEfF", "a-fA-F")
    return short if len(short) == 1 else f"[{short}]"
