"""A bad schema or tool is refused at the call, by name."""

import pytest
from tokenizers import Tokenizer, decoders, models

from forecheck import OptionError
from forecheck.text.structured.compiler import GrammarCompiler
from support.structures import QUESTION, TOOLS, named, tool


def nested(depth, inner=None):
    return {"items": nested(depth - 1, inner)} if depth > 1 else inner or {}


def references(count, wrap=lambda inner: {"properties": {"a": inner}}):
    definitions = {str(i): wrap({"$ref": f"#/$defs/{i + 1}"}) for i in range(count)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(count): {}}}


CYCLE = {}
CYCLE["anyOf"] = [CYCLE, CYCLE]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": '{"type": "object"}'}, "as a mapping"),
        ({"json_schema": {"name": "x", "arguments": {}}}, "would allow any JSON, since 'name' is no keyword"),
        ({"json_schema": {"type": "text"}}, "json_schema is invalid or unsupported: Invalid type: text.$"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"type": "string", "pattern": "(?=a)"}}, "look-around"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"$ref": "#"}}, "No answer can begin"),
        ({"json_schema": {"type": "string", "pattern": "^a{1000000000}$"}}, "more than 100,000 bytes in a row"),
        ({"json_schema": {"const": float("nan")}}, "cannot be written as JSON"),
        ({"json_schema": {"const": "\ud800"}}, "cannot be written as JSON"),
        ({"json_schema": {"enum": {1}}}, "type set"),
        ({"json_schema": nested(65)}, "more than 64 levels"),
        ({"json_schema": CYCLE}, "more than 64 levels"),
        ({"json_schema": {"description": "x" * 2**20}}, "limit is 1,048,576"),
        ({"json_schema": {"const": "x" * 20_001}}, "limit is 20,000"),
        ({"json_schema": {"properties": dict.fromkeys(map(str, range(1001)), True)}}, "1,001 entries in 'properties'"),
        ({"json_schema": references(990)}, "limit is 1,200"),  # It would overflow llguidance's stack.
        ({"tools": TOOLS[0]}, "a list of tools"),
        ({"tools": [{"name": "f"}]}, r"tools\[0\] must be"),
        ({"tools": [tool('a"b')]}, "The name of"),
        ({"tools": [tool("f", description=1)]}, "The description of"),
        ({"tools": [tool("f", {"type": "string"}, strict=True)]}, "schema of an object"),
        ({"tools": [tool("f", references(990))]}, "schema of 'f' has 991 different references"),
        ({"tools": [TOOLS[0], tool("f", {"properties": {"a": {"type": 3}}}, strict=True)]}, "schema of 'f' is invalid"),
        ({"tools": [tool("f", {"properties": {"a": {"uniqueItems": True}}}, strict=True)]}, "uniqueItems"),
        ({"tools": [TOOLS[0]] * 2}, "two functions named 'weather'"),
        ({"tools": [tool(f"f{i}") for i in range(513)]}, "limit is 512"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": "weather"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": named("rain")}, "not among the tools"),
        ({"grammar": "root ::= word"}, "no rule 'word'"),
        ({"grammar": 'start ::= "a"'}, "no rule 'root'"),
        ({"grammar": 'root ::= "a'}, "not valid GBNF.*line"),
        ({"grammar": 'root ::= "a"{1000000}'}, "100,000 times"),
        ({"grammar": "root ::= " + "(" * 9999}, "too deeply"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "not both"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "must be false"),
        ({"continue_final_message": True, "json_schema": {}}, "cannot be continued"),
        ({"parallel_tool_calls": "no"}, "true or false"),
        ({"template_options": ["a"]}, "a mapping"),
    ],
)
def test_a_refusal_names_its_cause(padded_engine, options, cause):
    with pytest.raises(OptionError, match=cause):
        padded_engine.stream(QUESTION, **{"template_options": {"enable_thinking": False}} | options)


@pytest.mark.parametrize("options", [{"tools": TOOLS}, {"template_options": {"a": 1}}])
def test_options_that_need_messages(engine, options):
    with pytest.raises(OptionError, match="list of messages"):
        engine.stream("hello", **options)


def test_schemas_at_the_limits_work(engine):
    deep = references(22, lambda inner: nested(51, inner))
    optional = {"type": "object", "properties": {f"p{i}": {"type": "null"} for i in range(1000)}}
    for schema in (nested(64), references(239), deep, optional):
        assert engine.generate("hello", json_schema=schema, max_tokens=8, seed=0).token_ids


def test_a_tokenizer_that_puts_spaces_between_tokens():
    tokenizer = Tokenizer(models.WordPiece({"a": 0, "##b": 1}, unk_token="a"))
    tokenizer.decoder = decoders.WordPiece()
    with pytest.raises(OptionError, match="byte-level BPE or SentencePiece"):
        GrammarCompiler(tokenizer, 2, set())
