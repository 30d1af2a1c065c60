"""Writes the grammar rules for a function's arguments, as one JSON object or as separate key-value members."""

from collections.abc import Iterator
from typing import Any

from forecheck.text.structured.keywords import Json
from forecheck.text.structured.markup import (
    ANY_WHITESPACE,
    PADDING,
    CallFormat,
    MemberFormat,
    escape,
    fixed_prefix,
    pattern_of,
)
from forecheck.text.structured.rules import ANYTHING, RuleSet, choice, frame, lexeme
from forecheck.text.structured.scalar_rules import BARE_KEY, none_of
from forecheck.text.structured.schemas import branches, properties_of
from forecheck.text.structured.settings import Function
from forecheck.text.structured.value_rules import ValueRules


class ArgumentRules:
    """Writes the rules for one function's arguments. Each method returns the body of a rule."""

    def __init__(self, rules: RuleSet, form: CallFormat, function: Function) -> None:
        self._rules, self._form, self._root = rules, form, function.parameters
        self._values = ValueRules(rules, form.notation, function.parameters, function.is_strict)
        self._is_strict = function.is_strict
        self._rest_of_string = ""  # the name of a rule, once it is needed

    def write(self) -> str:
        if members := self._form.members:
            shapes = [each for each in branches(self._root, self._root).schemas if each.get("type") == "object"]
            body = choice(self._arguments(shape, members) for shape in shapes or [{}])
        else:
            body = self._values.value(self._root)
        self._values.finish()
        return body

    def _arguments(self, schema: Json, members: MemberFormat) -> str:
        unlisted = " & ".join([choice([BARE_KEY]), *none_of(properties_of(schema))])

        def member(name: str | None, value: Any) -> str:
            start = frame(members.key_start) if members.key_start else ""
            key = self._rules.terminal(unlisted) if name is None else lexeme(name)
            return f"{start} {key} {choice(self._argument(members, value))}"

        return self._values.in_any_order(schema, member, members.separator)

    def _argument(self, members: MemberFormat, schema: Any) -> Iterator[str]:
        """Yields the alternatives for all that follows an argument's key: its opening, value and closing."""

        def literal(value: str, padding: str = "") -> str:
            # Where the argument may also be a string, extra whitespace around a value would make it one.
            is_exact = members.text and self._form.notation.is_loose and not padding
            closing = _exact_closing(members) if is_exact else frame(members.closing)
            return f"{choice(frame(each + padding) for each in members.openings)} {value} {closing}"

        if not members.text:
            yield literal(self._values.value(schema))
            return
        opening, found = members.text[0], branches(schema, self._root).schemas or branches(True, {}).schemas
        if all(map(_has_no_string, found)):
            yield literal(self._values.value(schema), PADDING * self._form.notation.is_loose)
            return
        # Where only the schema tells the types apart, an unrestricted string already matches the other types.
        is_covered = opening in members.openings and {"type": "string"} in found
        for branch in found:
            if "enum" in branch:
                values = self._values.enum_values(branch)
                yield from (
                    f"{frame(opening)} {self._enum_string(each, members)}" for each in values if isinstance(each, str)
                )
                if others := [each for each in values if not isinstance(each, str)]:
                    yield literal(self._values.value({"enum": others}))
            elif branch["type"] == "string":
                yield f"{frame(opening)} {self._string(branch, members)}"
            elif not is_covered:
                yield literal(self._values.value(branch))

    def _enum_string(self, value: str, members: MemberFormat) -> str:
        """The rule for one unquoted string of an enum, with its closing tag."""
        assert members.text
        if not self._form.notation.is_loose:
            return lexeme(value + members.text[1])
        return self._rules.terminal(f"{lexeme(value)} {_exact_closing(members)}")

    def _string(self, schema: Json, members: MemberFormat) -> str:
        """The rule for an unquoted string and its closing tag. `arguments._until_closing` must agree with it."""
        assert members.text
        if not self._form.notation.is_loose:
            return self._values.scalars.unquoted(schema, members.text[1])
        rules, tag = self._rules, _closing_tag(members)
        # The text before a tag that always closes the string, and before one that does so only if markup follows.
        own, in_line = (f"/{each}/" for each in _text_patterns(members))
        if limits := self._values.scalars.string_limits(schema):
            text = rules.terminal(" & ".join([*limits, f"~/{ANYTHING}{tag}{ANYTHING}/"]))
            # The template's line break is no part of the string, so no limit may count it.
            own = rules.terminal(" | ".join([f'{text} & ""', *[rf"{text} /\n/"] * _has_own_line(members)]))
            in_line, tag = rules.terminal(f"{text} & {in_line}"), _closing_tag(members, pattern_of(PADDING))
        # The limits hold only up to the first in-line tag, so a strict schema with such limits must end there.
        may_go_on = members.lookahead and not (self._is_strict and schema.keys() & {"maxLength", "pattern", "format"})
        if may_go_on and not self._rest_of_string:
            self._rest_of_string = rules.new_name()
            rules.define(self._rest_of_string, self._after_tag_in_line(members))
        rest = f"{self._rest_of_string}?" if may_go_on else ""
        return f"({rules.lazy(f'{own} /{tag}/')} | {rules.lazy(f'{in_line} /{tag}/')} {rest})"

    def _after_tag_in_line(self, members: MemberFormat) -> str:
        """The rule for the rest of a string, after an in-line closing tag and lookahead that began no markup."""
        rules, form, tag = self._rules, self._form, _closing_tag(members)
        frames = (members.key_start, form.suffix, form.joiner or form.suffix)
        markup = "|".join(escape(fixed_prefix(each)) for each in frames)

        def piece(pattern: str) -> str:
            return rules.lazy(rules.terminal(f"/{pattern}/ & ~/({markup}){ANYTHING}/"))

        # The lookahead may itself have begun a closing tag.
        own = [tag.removeprefix(escape(members.lookahead)), *[rf"{ANYTHING}\n{tag}"] * _has_own_line(members)]
        in_line = piece(f"({_text_patterns(members)[1]})?{tag}")
        return f"{piece('|'.join(own))} | {in_line} {self._rest_of_string}?"


def _has_own_line(members: MemberFormat) -> bool:
    """Whether the template begins a new line for the closing tag of a string."""
    return bool(members.text and members.text[1].startswith("\n"))


def _text_patterns(members: MemberFormat) -> tuple[str, str]:
    """Patterns for a string's text: before a closing tag that always ends it, and before an in-line one."""
    return (rf"({ANYTHING}\n)?", rf"{ANYTHING}[^\n]") if _has_own_line(members) else ("(?:)", "(?s:.+)")


def _exact_closing(members: MemberFormat) -> str:
    """The lexeme for a closing tag with no whitespace before it, or only what the template writes."""
    assert members.text
    whitespace = members.text[1].removesuffix(members.text[1].lstrip())
    return f"/({escape(whitespace)})?{_closing_tag(members, pattern_of(PADDING))}/"


def _closing_tag(members: MemberFormat, whitespace: str = ANY_WHITESPACE) -> str:
    """The pattern of a string's closing tag and lookahead. Inside a string, whitespace cannot be bounded."""
    assert members.text
    return escape(members.text[1].lstrip()) + (members.lookahead and whitespace + escape(members.lookahead))


def _has_no_string(branch: Json) -> bool:
    return not any(isinstance(each, str) for each in branch["enum"]) if "enum" in branch else branch["type"] != "string"
