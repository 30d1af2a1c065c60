"""Parses a call's arguments into JSON as they stream in. The grammar has made sure that they are well formed."""

import json
import re
from functools import lru_cache
from os.path import commonprefix

from forecheck.text.structured.keywords import Json, type_of
from forecheck.text.structured.loose_format import loose_format, padded
from forecheck.text.structured.markup import (
    ANY_WHITESPACE,
    WHITESPACE,
    CallFormat,
    Notation,
    escape,
    fixed_prefix,
    pattern_of,
)
from forecheck.text.structured.reader import Emit, Step, StreamReader
from forecheck.text.structured.schemas import argument_branches

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CDATA = "<![CDATA["
_WORD = re.compile(r"[-+.\w]+(?=[^-+.\w])|[^-+.\w]")
_HEX = "[0-9a-fA-F]"
# A surrogate comes only in a pair.
_CODE_UNIT = rf"[0-9a-cA-CefEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_ESCAPE = rf"\\(?:x{_HEX}{{2}}|u(?:{_CODE_UNIT})|U000{_HEX}{{5}}|[^xuU])"
_STRING_PIECE = {quote: re.compile(rf"(?:[^\\{quote}]+|{_ESCAPE})+|{quote}") for quote in "\"'"}
_NOT_JSON = re.compile(rf'{_ESCAPE}|["\x00-\x1f]')
# How a value of each type begins.
_STARTS = {"null": ["null", "None"], "boolean": ["true", "True", "false", "False"], "array": ["["], "object": ["{"]}
_STARTS |= {kind: list("-0123456789") for kind in ("integer", "number")}


def python_string_pattern(quote: str) -> str:
    return rf"{quote}(?:[^\\{quote}]|{_ESCAPE})*{quote}"


def read_arguments(reader: StreamReader, form: CallFormat, parameters: Json, emit: Emit) -> Step[None]:
    """Emits one call's arguments as JSON. They may be in any spelling of `loose_format(form)`."""
    if not (members := form.members):
        return (yield from _read_value(reader, form.notation, emit))
    end, key = _end_marker(form), _member_key(form)
    emit("{")
    comma = ""
    while True:
        yield from reader.skip_whitespace()
        if (separator := members.separator.strip()) and (yield from reader.peek([separator])):
            reader.skip_past(separator)
            yield from reader.skip_whitespace()
        if (yield from reader.comes_next(end)):
            return emit("}")
        found = yield from reader.take(key)
        emit(f"{comma}{json.dumps(found['key'], ensure_ascii=False)}: ")
        comma = ", "
        if members.text and found["text_opening"] is not None:
            is_typed = members.text[0] not in members.openings
            branches = [{"type": "string"}] if is_typed else argument_branches(parameters, found["key"])
            yield from _read_unquoted(reader, form, branches, emit)
        else:
            yield from _read_closed_value(reader, form.notation, members.closing, emit)


@lru_cache(64)
def _end_marker(form: CallFormat) -> str:
    """The shortest prefix of the markup after the last argument that cannot begin another. It has no whitespace."""
    assert form.members
    key_start, last = ("".join(frame.split()) for frame in (form.members.key_start, form.suffix))
    return last[: len(commonprefix([key_start, last])) + 1]  # noqa: RUF071


@lru_cache(64)
def _member_key(form: CallFormat) -> re.Pattern[str]:
    members = loose_format(form).members
    assert members
    text_opening = pattern_of(members.text[0]) if members.text else "(?!)"
    openings = "|".join([f"(?P<text_opening>{text_opening})", *map(pattern_of, members.openings)])
    return _key_pattern(pattern_of(members.key_start), openings, None if members.text else form.notation)


def _key_pattern(start: str, openings: str, notation: Notation | None) -> re.Pattern[str]:
    """A regex for a key and its opening. A key may hold `:`, so with a `notation` a value must be seen to follow.

    Without a notation any character must follow, since the opening may or may not end in a line break.
    """
    starts = ['"', "'", notation.quote, *(start for own in _STARTS.values() for start in own)] if notation else []
    ahead = "|".join(map(escape, filter(None, starts))) or "."
    return re.compile(f"{start}(?P<key>.*?)(?>{openings})(?={ahead})", re.DOTALL)


def _read_closed_value(reader: StreamReader, notation: Notation, closing: str, emit: Emit) -> Step[None]:
    yield from _read_value(reader, notation, emit)
    yield from reader.take(re.compile(ANY_WHITESPACE + pattern_of(padded(closing))))


def _read_unquoted(reader: StreamReader, form: CallFormat, found: list[Json], emit: Emit) -> Step[None]:
    """Emits an unquoted value. Only the schema tells `12` from "12"; if both fit, a whole valid value wins."""
    assert form.members
    listed = [value for each in found for value in each.get("enum", ())]
    types = {*map(type_of, listed), *(each["type"] for each in found if "enum" not in each)}
    if "string" not in types:
        yield from _read_closed_value(reader, form.notation, form.members.closing, emit)
    elif (yield from reader.peek([start for kind in types - {"string"} for start in _STARTS[kind]])):
        pieces: list[str] = []
        yield from _until_closing(reader, form, pieces.append)
        text = "".join(pieces)
        emit(_as_value(text, form.notation, set() if text in listed else types))
    else:
        emit('"')
        yield from _until_closing(reader, form, lambda text: emit(_escaped(text)))
        emit('"')


def _until_closing(reader: StreamReader, form: CallFormat, emit: Emit) -> Step[None]:
    """Emits an unquoted string. Its closing tag ends it only if more markup follows, and is otherwise its text.

    If the string is empty, or the tag is on the line of its own that the template gives it, the markup's first
    character is enough.
    """
    members = form.members
    assert members and members.text
    closing, tag = members.text[1], members.text[1].lstrip()
    markup = [fixed_prefix(padded(each)) for each in (members.separator + members.key_start, form.suffix)]
    marks, is_empty = [closing, tag], bool((yield from reader.peek([tag])))
    if members.has_cdata and (yield from reader.peek([_CDATA])):
        reader.skip_past(_CDATA)
        marks.append("]]>" + closing)
    while True:
        mark = yield from reader.until(marks, emit)
        while not (rest := reader.buffer[len(mark) :].lstrip(WHITESPACE)) and not reader.has_ended:
            yield
        marked = reader.buffer.removesuffix(rest)
        ahead = [commonprefix(markup)[:1]] if is_empty or (closing != tag and mark == closing) else markup  # noqa: RUF071
        if not rest or (yield from reader.peek([marked + each for each in ahead])):
            return reader.skip_past(mark)
        emit(reader.advance(len(mark)))
        is_empty = False


def _as_value(text: str, notation: Notation, types: set[str]) -> str:
    pieces: list[str] = []
    reader = StreamReader(text + " ", has_ended=True)
    next(_read_value(reader, notation, pieces.append), None)
    try:  # NaN and Infinity are no JSON, and `int` refuses them.
        kind = type_of(json.loads(value := "".join(pieces), parse_constant=int))
    except (ValueError, RecursionError):
        kind = None
    is_allowed = kind in types or (kind == "integer" and "number" in types)
    return value if is_allowed and reader.buffer == " " else json.dumps(text, ensure_ascii=False)


def _read_value(reader: StreamReader, notation: Notation, emit: Emit) -> Step[None]:
    """Emits one value as JSON, whichever notation it is written in."""
    brackets, word = list[str](), ""
    bare_key = _key_pattern("", escape(notation.colon.strip()) + ANY_WHITESPACE, notation)
    while True:
        yield from reader.skip_whitespace()
        if notation.quote and word in ("{", ",") and brackets[-1] == "{" and reader.buffer[0] not in '"}':
            emit(json.dumps((yield from reader.take(bare_key))["key"], ensure_ascii=False) + ": ")
        if notation.quote and (yield from reader.peek([notation.quote])):
            reader.skip_past(word := notation.quote)
            yield from _read_raw_string(reader, word, emit)
        elif (word := (yield from reader.take(_WORD))[0]) in _STRING_PIECE:
            emit('"')
            while (characters := (yield from reader.take(_STRING_PIECE[word]))[0]) != word:
                emit(_NOT_JSON.sub(_as_json, characters))
            emit('"')
        else:
            emit(word + " " if word in ",:" else _CONSTANTS.get(word, word))
            if word in "[{":
                brackets.append(word)
            elif word in "]}":
                del brackets[-1:]
        if not brackets:
            return


def _read_raw_string(reader: StreamReader, closing: str, emit: Emit) -> Step[None]:
    emit('"')
    reader.skip_past((yield from reader.until([closing], lambda text: emit(_escaped(text)))))
    emit('"')


def _as_json(found: re.Match[str]) -> str:
    """Converts an escape or a character of a Python string to JSON. An unknown escape keeps its backslash."""
    text, letter = found[0], found[0][1:2]
    if letter in ("x", "U"):
        code = int(text[2:], 16)
        return "\ufffd" if 0xD800 <= code < 0xE000 else _escaped(chr(code))
    if letter == "'":
        return letter
    return text if letter and letter in '"\\/bfnrtu' else _escaped(text)


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
