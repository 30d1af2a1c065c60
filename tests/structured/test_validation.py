"""An answer that breaks a keyword that no grammar enforces fails by that keyword's name."""

import json

import pytest

from forecheck import OptionError
from forecheck.text.structured import schema_validator, validation
from forecheck.text.structured.settings import check_structure
from support.grammars import answer_grammar_of
from support.structures import SCHEMA

UNIQUE = {"type": "array", "uniqueItems": True}


def check(schema, value):
    validation.check_answer(check_structure({"json_schema": schema, "strict_schema": False}), json.dumps(value))


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "cause"),
    [
        (UNIQUE, [1, True, [1], {"a": 1}], [{"a": 1}, {"a": 1.0}], r"'uniqueItems' of json_schema at \$,"),
        ({"properties": {"a": {"anyOf": [UNIQUE, {"type": "null"}]}}}, {}, {"a": [1, 1]}, r"'uniqueItems'.* \$\.a,"),
        ({"items": {"not": {"const": 1}}}, [2], [2, 1], r"'not'.* \$\[1\], where it has 1\."),
        ({"oneOf": [{"minimum": 1}, {"maximum": 2}]}, 3, 2, "'oneOf'"),
        ({"if": {"minimum": 1}, "then": {"multipleOf": 0.1}}, 1.1, 1.15, "'multipleOf'"),
        ({"contains": {"format": "date"}}, ["2024-02-29"], ["2023-02-29"], "'contains'"),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}, "'dependentRequired'"),
        ({"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False}, {"a": 1}, {"b": 1}, "'unevaluated"),
        ({"pattern": r"^(?!\.)(?<a>\p{L})\k<a>$"}, "éé", "éé\n", "'pattern'"),
        ({"patternProperties": {"^(?!a)": {"type": "null"}}}, {"a": 1, "b": None}, {"b": 1}, r"'type'.* \$\.b,"),
    ],
)
def test_a_keyword_is_checked(schema, valid, invalid, cause):
    assert answer_grammar_of(schema, is_strict=False).passes(json.dumps(valid))
    with pytest.raises(OptionError, match=cause) as refusal:
        check(schema, invalid)
    assert refusal.value.param == "json_schema"


def test_a_repeated_key_does_not_count_twice():
    grammar = answer_grammar_of({"type": "object", "minProperties": 2})
    assert grammar.passes('{"a": 1, "b": 1}') and not grammar.passes('{"a": 1, "a": 1}')


@pytest.mark.parametrize("odd", [{"format": "colour"}, {"$ref": "other.json"}, {"pattern": "("}, {"minLength": "a"}])
def test_what_says_nothing_fails_nothing_and_hides_nothing(odd):
    check(UNIQUE | {"items": odd}, ["a"])
    with pytest.raises(OptionError, match="uniqueItems"):
        check(UNIQUE | {"items": odd}, ["a", "a"])


def test_a_pattern_that_backtracks_without_end_is_given_up(monkeypatch):
    monkeypatch.setattr(schema_validator, "MATCH_SECONDS", 0.05)
    with pytest.raises(OptionError, match="cannot be checked"):
        check({"pattern": "^(?=(a|aa)+$)"}, "a" * 80 + "!")


def test_nothing_is_checked_where_the_grammar_enforced_all(monkeypatch):
    checked = []
    monkeypatch.setattr(validation, "violations", lambda schema, *_: [checked.append(schema)])
    for schema in (SCHEMA, {"type": "string", "format": "path"}, UNIQUE):
        check(schema, [])
    assert checked == [UNIQUE]


def test_a_strict_schema_leaves_out_a_part_that_nothing_fits():
    never = {"type": "object", "properties": {"b": {"allOf": [{"const": 1}, {"const": 2}]}}, "required": ["b"]}
    grammar = answer_grammar_of({"properties": {"a": never}})
    assert grammar.admits("{}") and not grammar.admits('{"a": {"b": 1}}')
