"""Turns a call's arguments into JSON as they arrive. They are well formed, as the grammar sees to that."""

import json
import re
from os.path import commonprefix

from forecheck.text.structured.markup import CallFormat, Members, Notation, escape, fixed_start
from forecheck.text.structured.reader import Emit, Reader, Step
from forecheck.text.structured.schemas import Json, argument_branches, type_of

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CDATA = "<![CDATA["
_WORD = re.compile(r"[-+.\w]+(?=[^-+.\w])|[^-+.\w]")
_HEX = "[0-9a-fA-F]"
# A surrogate comes only in a pair.
_UNIT = rf"[0-9a-cA-CefEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_ESCAPE = rf"\\(?:x{_HEX}{{2}}|u(?:{_UNIT})|U000{_HEX}{{5}}|[^xuU])"
_CHARACTERS = {quote: re.compile(rf"(?:[^\\{quote}]+|{_ESCAPE})+|{quote}") for quote in "\"'"}
_NOT_JSON = re.compile(rf'{_ESCAPE}|["\x00-\x1f]')
# How a value of each type begins.
_STARTS = {"null": ["null", "None"], "boolean": ["true", "True", "false", "False"], "array": ["["], "object": ["{"]}
_STARTS |= {kind: list("-0123456789") for kind in ("integer", "number")}


def python_string_pattern(quote: str) -> str:
    return rf"{quote}(?:[^\\{quote}]|{_ESCAPE})*{quote}"


def read_arguments(reader: Reader, form: CallFormat, parameters: Json, emit: Emit) -> Step[None]:
    if not (members := form.members):
        return (yield from _literal(reader, form.notation, emit))
    end = fixed_start(commonprefix([form.last, form.next or form.last]))  # noqa: RUF071
    openings = [*members.openings, *(members.text or ())[:1]]
    key = _key_pattern(members.separator, members.key_start, openings, None if members.text else form.notation)
    emit("{")
    comma = ""
    while not (yield from reader.peek([end])):
        name, opening = (yield from reader.take(key)).groups()
        emit(f"{comma}{json.dumps(name, ensure_ascii=False)}: ")
        comma = ", "
        if members.text and opening == members.text[0]:
            found = argument_branches(parameters, name) if opening in members.openings else [{"type": "string"}]
            yield from _unquoted(reader, members, form.notation, found, emit)
        else:
            yield from _literal(reader, form.notation, emit)
            yield from reader.take(re.compile(escape(members.closing)))
    return emit("}")


def _key_pattern(separator: str, start: str, openings: list[str], notation: Notation | None) -> re.Pattern[str]:
    """A key may hold a short opening such as `:`, so with a `notation` a value must be seen to follow."""
    starts = ['"', "'", notation.quote, *(start for own in _STARTS.values() for start in own)] if notation else []
    ahead = "|".join(map(escape, filter(None, starts)))
    ends = "|".join(map(escape, openings))
    return re.compile(f"(?:{escape(separator)})?{escape(start)}(.*?)({ends})(?={ahead})", re.DOTALL)


def _unquoted(reader: Reader, members: Members, notation: Notation, found: list[Json], emit: Emit) -> Step[None]:
    """Only the schema tells `12` from "12". What may be either is a string unless all of it is a value."""
    assert members.text
    closing, listed = members.text[1], [value for each in found for value in each.get("enum", ())]
    types = {*map(type_of, listed), *(each["type"] for each in found if "enum" not in each)}
    if "string" not in types:
        yield from _literal(reader, notation, emit)
        yield from reader.take(re.compile(escape(members.closing)))
    elif (yield from reader.peek([closing.lstrip()])):
        yield from _raw_string(reader, [closing.lstrip()], emit)
    elif members.has_cdata and (yield from reader.peek([_CDATA])):
        reader.pass_over(_CDATA)
        yield from _raw_string(reader, ["]]>" + closing, closing], emit)
    elif (yield from reader.peek([start for kind in types - {"string"} for start in _STARTS[kind]])):
        pieces: list[str] = []
        yield from reader.until([closing], pieces.append)
        reader.pass_over(closing)
        text = "".join(pieces)
        emit(_as_value(text, notation, set() if text in listed else types))
    else:
        yield from _raw_string(reader, [closing], emit)


def _as_value(text: str, notation: Notation, types: set[str]) -> str:
    pieces: list[str] = []
    reader = Reader(text + " ", has_ended=True)
    next(_literal(reader, notation, pieces.append), None)
    try:
        kind = type_of(json.loads(value := "".join(pieces)))
    except (ValueError, RecursionError):
        kind = None
    is_allowed = kind in types or (kind == "integer" and "number" in types)
    return value if is_allowed and reader.held == " " else json.dumps(text, ensure_ascii=False)


def _literal(reader: Reader, notation: Notation, emit: Emit) -> Step[None]:
    """One value in any notation."""
    brackets, word = list[str](), ""
    bare_key = _key_pattern("", "", [notation.colon], notation)
    while True:
        yield from reader.skip_blanks()
        if notation.quote and word in ("{", ",") and brackets[-1] == "{" and reader.held[0] not in '"}':
            emit(json.dumps((yield from reader.take(bare_key))[1], ensure_ascii=False) + ": ")
        if notation.quote and (yield from reader.peek([notation.quote])):
            reader.pass_over(word := notation.quote)
            yield from _raw_string(reader, [word], emit)
        elif (word := (yield from reader.take(_WORD))[0]) in _CHARACTERS:
            emit('"')
            while (characters := (yield from reader.take(_CHARACTERS[word]))[0]) != word:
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


def _raw_string(reader: Reader, closings: list[str], emit: Emit) -> Step[None]:
    emit('"')
    reader.pass_over((yield from reader.until(closings, lambda text: emit(_escaped(text)))))
    emit('"')


def _as_json(found: re.Match[str]) -> str:
    """An escape or a character of a Python string. As there, an unknown escape keeps its backslash."""
    text, letter = found[0], found[0][1:2]
    if letter in ("x", "U"):
        code = int(text[2:], 16)
        return "\ufffd" if 0xD800 <= code < 0xE000 else _escaped(chr(code))
    if letter == "'":
        return letter
    return text if letter and letter in '"\\/bfnrtu' else _escaped(text)


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
