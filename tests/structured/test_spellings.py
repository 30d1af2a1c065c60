"""A grammar admits each valid value in each of JSON's spellings, and no invalid one. jsonschema is the judge."""

import datetime
import ipaddress
import itertools
import json
import random
import re
from decimal import Decimal

import jsonschema
import pytest

from forecheck.text.structured.markup import Notation
from support.grammars import answer_grammar_of, tool_grammar_of

CHARACTERS = 'ab1 é/"\\\n\t\0\x7f<中😀'
NAMES = ["a", "b", "größe", "a/b", "c"]
PATTERNS = ["^[a-z]+$", "é", r"^[^<]*$", r"^(a|😀)", r"\d$", r"^\S+/", r"^[\x00-\x7f]*$", "(^a|b$)"]
NUMBERS = [0, 1, -1, 5, 7, 10, 12, 1000, -300, 0.5, -2.5, 0.001, 1.25]


def random_schema(rng, depth=0):
    def some(**keywords):
        return {key: value for key, value in keywords.items() if rng.random() < 0.4}

    def child():
        return random_schema(rng, depth + 1)

    kind = rng.choice(["string", "integer", "number", "enum"] + ["array", "object", "object", "choice"] * (depth < 2))
    if kind == "string":
        return {"type": kind} | some(minLength=1, maxLength=rng.randint(1, 4), pattern=rng.choice(PATTERNS))
    if kind in ("integer", "number"):
        low, high = sorted(rng.sample(NUMBERS, 2))
        bounds = {rng.choice(["minimum", "exclusiveMinimum"]): low, rng.choice(["maximum", "exclusiveMaximum"]): high}
        return {"type": rng.choice([kind, [kind, "null"]])} | some(**bounds)
    if kind == "enum":
        return {"enum": [random_value(rng, {}, 1) for _ in range(3)]}
    if kind == "array":
        return {"type": kind} | some(items=child(), prefixItems=[child()], minItems=1, maxItems=rng.randint(1, 3))
    if kind == "choice":
        first = child()
        alike = (each for each in iter(child, None) if each.get("type") == first.get("type"))
        return rng.choice([{"anyOf": [first, child()]}, {"allOf": [first, next(itertools.islice(alike, 1), {})]}])
    listed = {name: child() for name in rng.sample(NAMES, rng.randint(0, 3))}
    limits = some(additionalProperties=rng.choice([False, child()]), patternProperties={"^a": child()})
    limits |= some(minProperties=1, maxProperties=2)
    return {"type": kind, "properties": listed, "required": list(some(**listed))[:2]} | limits


def random_value(rng, schema, depth=0):
    """A value that often fits the schema. Listed keys come first, in any order."""
    if parts := schema.get("anyOf") or schema.get("allOf"):
        return random_value(rng, rng.choice(parts), depth)
    if "enum" in schema and rng.random() < 0.8:
        return rng.choice(schema["enum"])
    kinds = ["string", "number", "null", "boolean"] + ["array", "object"] * (depth < 2)
    kind = schema["type"] if "type" in schema and rng.random() < 0.95 else rng.choice(kinds)
    kind = rng.choice(kind) if isinstance(kind, list) else kind
    if kind == "array":
        items = [*schema.get("prefixItems", []), *[schema.get("items", {})] * 3]
        return [random_value(rng, item, depth + 1) for item in items[: rng.randint(0, 3)]]
    if kind == "object":
        listed = schema.get("properties", {})
        names = rng.sample(list(listed), rng.randint(len(listed) // 2, len(listed)))
        names += [name for name in ["ax", "zé"] if rng.random() < 0.2]
        return {name: random_value(rng, listed.get(name, {}), depth + 1) for name in names}
    if kind == "string":
        return "".join(rng.choices(CHARACTERS, k=rng.randint(0, 4)))
    return {"null": None, "boolean": rng.random() < 0.5}.get(kind, rng.choice(NUMBERS))


def spelled(rng, value):
    def blanks():
        return rng.choice(["", "", " ", "\n    ", "\r\n\t", "  \n\n "])

    def character(each):
        ways = [json.dumps(each)[1:-1], json.dumps(each, ensure_ascii=False)[1:-1], *["\\/"] * (each == "/")]
        if not re.fullmatch("[a-z0-9 ]", each):
            units = re.findall("....", each.encode("utf-16-be").hex())
            ways += ["".join(f"\\u{case(unit)}" for unit in units) for case in (str.lower, str.upper)]
        return rng.choice(ways)

    if isinstance(value, str):
        return '"' + "".join(map(character, value)) + '"'
    if isinstance(value, list):
        return "[" + (",".join(blanks() + spelled(rng, item) + blanks() for item in value) or blanks()) + "]"
    if isinstance(value, dict):
        members = (f"{spelled(rng, key)}{blanks()}:{blanks()}{spelled(rng, item)}" for key, item in value.items())
        return "{" + (",".join(blanks() + member + blanks() for member in members) or blanks()) + "}"
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    ways = [str(value), f"{value:.4f}"]
    if value != 12:  # An integer's mantissa has no fraction.
        ways += [f"{Decimal(str(value)).normalize():e}".replace("+", ""), f"{value:.3E}"]
    return rng.choice(ways)


def has_one_order(value):
    items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
    return not (isinstance(value, dict) and len(value) > 1) and all(map(has_one_order, items))


@pytest.mark.parametrize("seed", range(3))
def test_random_values_of_random_schemas(seed):
    rng, counts = random.Random(seed), {True: 0, False: 0}
    for _ in range(60):
        schema = random_schema(rng)
        values = [random_value(rng, schema) for _ in range(20)]
        # Python's $ also matches before a last line break.
        judge = jsonschema.Draft202012Validator(json.loads(json.dumps(schema).replace("$", r"\\Z")))
        if not any(map(judge.is_valid, values)):
            continue
        answer, usual = (answer_grammar_of(schema, is_strict=False, is_loose=each) for each in (True, False))
        call = tool_grammar_of(schema)
        for value in values:
            text, is_valid = spelled(rng, value), judge.is_valid(value)
            assert json.loads(text) == value
            counts[is_valid] += 1
            assert call.admits(text) == is_valid or not (is_valid or call.is_exact), (schema, text)
            assert answer.passes(text) == is_valid or (is_valid and not has_one_order(value)), (schema, text)
            for plain in (json.dumps(value, ensure_ascii=False), json.dumps(value, indent=2)):
                assert answer.admits(plain) or not usual.admits(plain), (schema, plain)
    assert min(counts.values()) > 200


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "string"}, r'"Montr\u00e9al \u00C9 http:\/\/a \ud83d\uDE00 \u0041"'),
        ({"type": "string", "minLength": 2, "maxLength": 2}, r'"\ud83d\ude00\/"'),
        ({"type": "string", "pattern": r"^\p{Lu}[\p{L}\s]+$"}, r'"\u00c9\u0061\n\ud835\udc00"'),
        ({"type": "string", "pattern": r"(?i)^(?<name>é)[\w-.]+\/$"}, r'"\u00c9a-.\/"'),
        ({"type": "string", "format": "uri"}, r'"http:\/\/a.b\/c?d=1\u0026e"'),
        ({"enum": ["Montréal", "Montreal"]}, r'"Montr\u00E9al"'),
        ({"enum": ["Montréal", "Montreal"]}, r'"Montr\u0065al"'),
        ({"additionalProperties": False, "properties": {"é/": {"const": [1]}}}, r'{"\u00e9\/":[1.0]}'),
        ({"propertyNames": {"pattern": "^é"}}, r'{"\u00e9a": 1}'),
        *(({"type": "integer"}, text) for text in ["-0", "5.0", "1e3", "1E+2", "15e2", "1.000000e+03"]),
        *(({"type": "number", "minimum": 0, "maximum": 1}, text) for text in ["1e-5", "2.5E-07", "1.00", "0e0"]),
        *(({"type": "integer", "multipleOf": 5}, text) for text in ["-5.0", "1e3", "15"]),
        *(({"type": "number", "multipleOf": 0.01}, text) for text in ["1", "1.5", "1.50", "5e-2"]),
        *(({"type": "number", "multipleOf": 0.5}, text) for text in ["2", "2.0", "2.5"]),
        ({"type": "number", "exclusiveMinimum": 1}, "1e300"),
    ],
)
def test_a_spelling_is_admitted(schema, text):
    assert answer_grammar_of(schema).admits(text)
    assert tool_grammar_of(schema).admits(text)


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        # A model that did not expect these letters would take the backslash as a way out.
        ({"enum": ["north", "south"]}, '"n', "\\"),
        ({"type": "object", "required": ["name"]}, '{"', "\\"),
        ({"type": "string", "format": "date"}, '"2024', "\\"),
        # "4.5" could be finished only as a value ten times as great.
        ({"type": "integer"}, "4.", "5"),
        ({"type": "string"}, r'"\ud83d', '"'),
        ({"properties": {"a": {"type": "null"}}}, r'{"\u0061', '"'),
        ({"patternProperties": {"^a": False}}, r'{"\u006', "1"),
        ({"type": "array"}, "[1\n\n" + " " * 64, " "),
    ],
)
def test_where_a_model_is_stopped(schema, allowed, refused):
    grammar = answer_grammar_of(schema)
    assert grammar.allows_start(allowed) and not grammar.allows_start(allowed + refused)


@pytest.mark.parametrize("seed", range(2))
def test_bounds_hold_in_each_spelling(seed):
    rng = random.Random(seed)

    def number():
        return Decimal(rng.choice([0, 1, 9, 10, 11, 99, 101, 125, -1, -10, -125])).scaleb(rng.choice([-3, -1, 0, 0, 2]))

    for _ in range(40):
        low, high = sorted([number(), number()])
        is_open = low < high and rng.random() < 0.5
        keys = ["exclusiveMinimum", "exclusiveMaximum"] if is_open else ["minimum", "maximum"]
        grammar = answer_grammar_of({"type": "number", keys[0]: float(low), keys[1]: float(high)})
        for value in [low, high, *(number() for _ in range(20))]:
            for text in (f"{value:f}", f"{value:.6f}", f"{value.normalize():e}", f"{float(value):E}"):
                assert grammar.admits(text) == (low < value < high if is_open else low <= value <= high), (low, high)


def test_an_integers_bounds_hold_in_each_spelling():
    ends = [None, -1200, -7, 0, 1, 18, 100, 65535, 2**63 - 1]
    values = [0, 1, -1, 7, -7, -8, 17, 18, 20, 99, 100, 101, 1000, -1200, -1300, 65535, 65536, 70000, 2**63 - 1, 2**63]
    for low, high in [*itertools.combinations(ends, 2), *((end, None) for end in ends)]:
        grammar = answer_grammar_of({"type": "integer", "minimum": low, "maximum": high})
        for value in values:
            fits = (low is None or low <= value) and (high is None or value <= high)
            texts = [str(value), f"{value}.0", *[f"{value // 100}e2"] * (value % 100 == 0)]
            assert [grammar.admits(text) for text in texts] == [fits] * len(texts), (low, high, value)


def test_a_large_enum_keeps_the_escapes_of_its_few_accents():
    grammar = answer_grammar_of({"enum": [*(f"town {number}" for number in range(500)), "Montréal", None]})
    assert all(map(grammar.admits, ['"town 499"', r'"Montr\u00e9al"', "null"])) and not grammar.admits('"town 500"')


def is_read_by(read, text):
    try:
        read(text)
    except ValueError:
        return False
    return True


def test_formats_agree_with_the_standard_library():
    rng = random.Random(0)
    dates = [f"{y}-{m:02}-{d:02}" for y in (1900, 2000, 2023, 2024) for m in range(14) for d in (0, 1, 28, 29, 30, 31)]
    groups = ["", "0", "fF", "abcd", "1", "2", "3", "1.2.3.4", "12345"]
    addresses = [":".join(rng.choices(groups, [3, 3, 3, 3, 3, 3, 3, 1, 1], k=rng.randint(3, 9))) for _ in range(2000)]
    for name, read, texts in [("date", datetime.date.fromisoformat, dates), ("ipv6", ipaddress.IPv6Address, addresses)]:
        grammar = answer_grammar_of({"type": "string", "format": name})
        valid = [text for text in texts if is_read_by(read, text)]
        assert [text for text in texts if grammar.admits(json.dumps(text))] == valid and len(valid) > 100


def test_an_answers_required_properties_keep_their_order_and_the_others_come_anywhere():
    schema = {"properties": dict.fromkeys("abcd", True), "required": ["d", "b"], "additionalProperties": False}
    loose, usual = (answer_grammar_of(schema, is_loose=each) for each in (True, False))
    for names in (each for count in range(5) for each in itertools.permutations("abcd", count)):
        text, is_valid = json.dumps(dict.fromkeys(names, 1)), [name for name in names if name in "bd"] == ["b", "d"]
        assert loose.admits(text) == is_valid
        assert usual.admits(text) == (is_valid and list(names) == sorted(names))


def test_an_answer_with_many_properties():
    names = [f"p{number}" for number in range(150)]
    grammar = answer_grammar_of({"properties": dict.fromkeys(names, True), "required": ["p3", "p140"]})
    assert grammar.admits(json.dumps(dict.fromkeys(names, 1)))
    assert grammar.admits(json.dumps(dict.fromkeys(["p9", "p3", "p1", "p140", *map(str, range(3000)), "p130"], 1)))
    assert not grammar.admits(json.dumps(dict.fromkeys(names[:140], 1)))


@pytest.mark.parametrize(
    ("notation", "usual", "others"),
    [
        (Notation(), '{"a": ["x", null], "b": 1}', ['{"b":1,"a":[\n"x" ,null ] }']),
        (Notation(",", ":", quote="<q>"), "{a:[<q>x<q>,null],b:1}", ["{ b: 1 ,\n a:[ <q>x<q>, null ]\n}"]),
        (Notation(", ", ": ", True, True), "{'a': ['x', None], 'b': 1}", ["{'b' :1,\"a\":[\n'x',null]}"]),
    ],
    ids=["json", "bare keys", "python"],
)
def test_blanks_in_each_notation(notation, usual, others):
    schema = {"properties": {"a": {"items": {"type": ["string", "null"]}}, "b": {"type": "integer"}}}
    narrow, loose = (tool_grammar_of(schema, notation._replace(is_loose=each)) for each in (False, True))
    assert narrow.admits(usual) and not any(map(narrow.admits, others))
    assert all(map(loose.admits, [usual, *others]))
