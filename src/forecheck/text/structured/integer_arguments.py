"""Rewrites `4.0` and `1e3` as integers in a call's arguments, where the schema asks for an integer.

JSON Schema allows those spellings, but Python reads them as floats, and Go refuses them for an `int`.
"""

import json
import re
from decimal import Decimal

from forecheck.text.structured.intersection import item_of, property_of
from forecheck.text.structured.keywords import Json, type_of
from forecheck.text.structured.schemas import branches

_NOT_PLAIN = re.compile(r"-?\d+(?:\.0+|(?:\.0+)?[eE][+-]?\d{1,3})")
_STRING_OR_MARK = re.compile(r'"(?:[^"\\]|\\.)*+"|["{}\[\],]')


class IntegerRewriter:
    def __init__(self, parameters: Json) -> None:
        self._root = parameters
        self._unscanned: list[str] = []  # pieces that are scanned only once a number's path is needed
        self._path: list[str | int | None] = []  # the key or index at each level, or None before a key

    def rewrite(self, piece: str) -> str:
        """Returns the next piece of the arguments' JSON, rewritten if need be. Each number must be one piece."""
        if _NOT_PLAIN.fullmatch(piece) and self._update_path() and self._wants_integer():
            number = Decimal(piece)
            piece = str(int(number)) if number == int(number) else piece
        self._unscanned.append(piece)
        return piece

    def _update_path(self) -> bool:
        """Brings `_path` up to the end of the text so far. Returns False if that is inside a string."""
        text, path = "".join(self._unscanned), self._path
        for found in _STRING_OR_MARK.finditer(text):
            if (word := found[0]) == '"':
                self._unscanned = [text[found.start() :]]
                return False
            if word in "{[":
                path.append(0 if word == "[" else None)
            elif word in "}]":
                path.pop()
            elif word == ",":
                path[-1] = path[-1] + 1 if isinstance(path[-1], int) else None
            elif path[-1] is None:
                path[-1] = json.loads(word)
        self._unscanned = []
        return True

    def _wants_integer(self) -> bool:
        found = branches(self._root, self._root).schemas
        for step in self._path:
            kind = "array" if isinstance(step, int) else "object"
            holders = [each for each in found if each.get("type") == kind]
            inner = [
                item_of(each, step) if isinstance(step, int) else property_of(each, step or "") for each in holders
            ]
            found = [each for schema in inner for each in branches(schema, self._root).schemas]
        types = {kind for each in found for kind in (map(type_of, each["enum"]) if "enum" in each else [each["type"]])}
        return "integer" in types and "number" not in types
