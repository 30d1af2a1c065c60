"""Writes the grammar of a whole answer, in llguidance's dialect of Lark. The parser reads what this allows."""

import json
import re

from forecheck.text.structured.markup import (
    ANY_BLANKS,
    END_THINK,
    PYTHON_TAG,
    THINK,
    CallFormat,
    Dialect,
    head_pattern,
)
from forecheck.text.structured.schemas import Json
from forecheck.text.structured.settings import Structure

# Models learn calls as `json.dumps` writes them, and then all between two values is forced.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# A small model that may not indent an answer writes nonsense, and one that may do so without bound never stops.
_INDENTED = {"whitespace_pattern": r" |\n[ \t]{0,64}", "item_separator": ",", "key_separator": ": "}
_ANYTHING = "(?s:.*)"


def answer_grammar(structure: Structure, dialect: Dialect) -> str:
    rules = _call_rules(structure, dialect.calls) if structure.functions else {}
    if structure.must_call:
        rules |= _bound_start(dialect, "calls")
    elif structure.json_schema is not None:
        rules |= _bound_start(dialect, "(value | calls)" if structure.functions else "value")
        # The lexer can follow a value and a call that begin alike only if they have one layout.
        is_ambiguous = structure.functions and not dialect.calls.tag
        rules["value"] = schema_rule(structure.json_schema, True, _ONE_LINE if is_ambiguous else _INDENTED)
    else:
        rules |= _free_start(structure, dialect)
    return "\n".join(f"{name}: {body}" for name, body in rules.items())


def schema_rule(schema: Json, is_strict: bool, layout: Json = _ONE_LINE) -> str:
    """A schema's own options for llguidance are dropped, since they could make the answer invalid."""
    return "%json " + json.dumps(schema | {"x-guidance": layout | {"lenient": not is_strict}})


def _call_rules(structure: Structure, form: CallFormat) -> dict[str, str]:
    """`call` comes after the tag. It is made of JSON's own words, so that the lexer need not choose between it and a
    value that begins in the same way."""
    rules, named = {}, []
    for index, function in enumerate(structure.functions):
        rules[f"arguments_{index}"] = schema_rule(function.parameters, function.is_strict)
        named.append(_words(f'"{function.name}"', ", ", f'"{form.key}"', ": ") + f" arguments_{index}")
    head = _words(form.opening, "{", '"name"', ": ")
    return rules | {
        "call": f"{head} ({' | '.join(named)}) {_words('}', form.closing)}",
        "more": f"({_words(form.separator, form.tag)} call)*" if structure.calls_several else '""',
        "calls": f"{_words(form.tag)} call more",
    }


def _bound_start(dialect: Dialect, body: str) -> dict[str, str]:
    """Nothing but thinking may come before `body`."""
    if dialect.thinking in ("never", "unexpected"):
        return {"start": body}
    is_open = dialect.thinking == "open"
    return {
        "start": rf"(thought /[ \n]{{1,4}}/?){'' if is_open else '?'} {body}",
        "thought[lazy]": _thought("" if is_open else THINK),
    }


def _free_start(structure: Structure, dialect: Dialect) -> dict[str, str]:
    """Any text, until a call has begun."""
    form, not_text = dialect.calls, []
    if form.tag:
        rules = {"body": "TEXT | lead call more", "lead[lazy]": f"TEXT {_words(form.tag)}"}
    else:
        names, tag = [function.name for function in structure.functions], ANY_BLANKS + _escape(PYTHON_TAG)
        bare = [f'/{ANY_BLANKS}{head_pattern([name])}/ " "? arguments_{i} "}}"' for i, name in enumerate(names)]
        rules = {"body": f"TEXT | (/{tag}/ call | {' | '.join(bare)}) more"}
        not_text += [tag, ANY_BLANKS + head_pattern(names)]
    if dialect.thinking == "never":
        rules["start"] = "body"
    elif dialect.thinking == "open":
        rules |= {"start": "thought body", "thought[lazy]": _thought("")}
    else:
        opening = (ANY_BLANKS if dialect.thinking == "optional" else "") + THINK
        rules |= {"start": "thought? body", "thought[lazy]": _thought(opening)}
        not_text.append(opening)
    return rules | {"TEXT": " & ~".join(f"/{start}{_ANYTHING}/" for start in ["", *not_text])}


def _thought(opening: str) -> str:
    return f"/{opening}{_ANYTHING}{_escape(END_THINK)}/"


def _words(*words: str) -> str:
    return " ".join(json.dumps(word) for word in words if word)


def _escape(tag: str) -> str:
    return re.sub("[|/]", r"\\\g<0>", tag)
