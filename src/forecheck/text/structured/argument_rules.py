"""Writes the rules for a function's arguments, as one object or as a series of members."""

from collections.abc import Iterator
from typing import Any

from forecheck.text.structured.markup import CallFormat, Members
from forecheck.text.structured.rules import Rules, choice, lexeme
from forecheck.text.structured.schemas import Json, branches, properties_of
from forecheck.text.structured.settings import Function
from forecheck.text.structured.values import BARE_KEY, ValueRules


class ArgumentRules:
    """For one function. Each method gives the body of a rule."""

    def __init__(self, rules: Rules, form: CallFormat, function: Function) -> None:
        self._rules, self._form, self._root = rules, form, function.parameters
        self._values = ValueRules(rules, form.notation, function.parameters, function.is_strict)

    def write(self) -> str:
        if members := self._form.members:
            shapes = [each for each in branches(self._root, self._root).schemas if each.get("type") == "object"]
            body = choice(self._arguments(shape, members) for shape in shapes or [{}])
        else:
            body = self._values.value(self._root)
        self._values.finish()
        return body

    def _arguments(self, schema: Json, members: Members) -> str:
        def member(name: str | None, value: Any) -> str:
            start = lexeme(members.key_start) if members.key_start else ""
            key = self._values.other_key([BARE_KEY], set(properties_of(schema))) if name is None else lexeme(name)
            return f"{start} {key} {choice(self._argument(members, value))}"

        return self._values.in_any_order(schema, member, members.separator)

    def _argument(self, members: Members, schema: Any) -> Iterator[str]:
        """All that follows the key."""

        def literal(value: str) -> str:
            return f"{choice(map(lexeme, members.openings))} {value} {lexeme(members.closing)}"

        if not members.text:
            yield literal(self._values.value(schema))
            return
        (opening, closing), found = members.text, branches(schema, self._root).schemas or branches(True, {}).schemas
        if all(map(_has_no_string, found)):
            yield literal(self._values.value(schema))
            return
        # A string that may be anything covers the other types, where only the schema tells them apart.
        is_covered = opening in members.openings and {"type": "string"} in found
        for branch in found:
            if "enum" in branch:
                values = self._values.fitting(branch)
                yield from (f"{lexeme(opening)} {lexeme(each + closing)}" for each in values if isinstance(each, str))
                if others := [each for each in values if not isinstance(each, str)]:
                    yield literal(self._values.value({"enum": others}))
            elif branch["type"] == "string":
                yield f"{lexeme(opening)} {self._values.unquoted(branch, closing)}"
            elif not is_covered:
                yield literal(self._values.value(branch))


def _has_no_string(branch: Json) -> bool:
    return not any(isinstance(each, str) for each in branch["enum"]) if "enum" in branch else branch["type"] != "string"
