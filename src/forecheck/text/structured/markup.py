"""Describes how a model marks its reasoning ("thought"), its text and its tool calls.

A frame is the fixed text around names and values, such as `<tool_call>{"name": "`. It may hold placeholders.

A tag may be a special token, an added token or plain text. Grammars and the parser know it by its spelling, so a
token that must be told from the same text in ordinary tokens is spelled with `TOKEN_MARK` in front.
"""

import json
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
RESULT, END_RESULT = "<tool_response>", "</tool_response>"
PYTHON_TAG = "<|python_tag|>"
# Tokenizers that have these tags often do not mark them special.
_GEMMA_TAGS = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>')
TAGS = (THINK, END_THINK, CALL, END_CALL, PYTHON_TAG, RESULT, END_RESULT, *_GEMMA_TAGS)
TAG = re.compile(r"<[^<>\s=]+>|\[/?[A-Z_]+\]")

WHITESPACE = " \t\r\n"
ANY_WHITESPACE = r"[ \t\r\n]*"

# Placeholders in a frame: the function's name, the call's id, the call's number, and optional whitespace.
NAME, ID, NUMBER, GAP = "\0\1\2\3"
_PLACEHOLDER_PATTERNS = {ID: "[A-Za-z0-9_-]{1,40}", NUMBER: "[0-9]{1,4}", GAP: r"[ \n]{0,2}"}
# A loose format also has `optional` parts, and PADDING: a few spaces, then line breaks and an indentation. A small
# model that may not indent writes nonsense, and one that may do so without bound never stops.
PADDING, _OPTIONAL, _END_OPTIONAL = "\4\5\6"
_PLACEHOLDER_PATTERNS |= {PADDING: r"[ \t]{0,8}(?:(?:\r?\n){1,2}[ \t]{0,64})?", _OPTIONAL: "(?:", _END_OPTIONAL: ")?"}
# Unicode reserves this noncharacter for a program's own use.
TOKEN_MARK = "\ufdd0"


class Notation(NamedTuple):
    """How a value is spelled. The default is what `json.dumps` writes, which forces all between two values."""

    comma: str = ", "
    colon: str = ": "
    has_python_constants: bool = False  # True, False and None, besides JSON's constants
    has_python_strings: bool = False
    quote: str = ""  # a delimiter for strings that have no escapes. If it is set, keys are unquoted
    is_loose: bool = False  # whether every other valid spelling is allowed too, such as with other whitespace


class MemberFormat(NamedTuple):
    """How arguments are written one by one, not as a JSON object: `key_start`, key, an opening, value, `closing`."""

    key_start: str
    openings: tuple[str, ...]  # several if the template names the value's type there
    closing: str
    separator: str
    text: tuple[str, str] | None = None  # the opening and closing of a string, if strings are unquoted
    has_cdata: bool = False  # whether an unquoted string may be wrapped in XML's CDATA
    lookahead: str = ""  # the first character of the markup after an argument, if `closing` includes it


class CallFormat(NamedTuple):
    """The frames of tool calls: a prefix, the name, a name suffix, the arguments, and `suffix` or `joiner`."""

    prefixes: tuple[str, ...]  # the alternatives for what comes before the first call's name
    name_suffixes: tuple[str, ...]  # the alternatives for what comes between a name and its arguments
    joiner: str | None  # from one call's arguments to the next name. None if an answer has one call at most
    suffix: str  # after the last call's arguments
    notation: Notation = Notation()
    members: MemberFormat | None = None

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Writes calls, each a name and its arguments, for a template that does not write them itself."""
        written = [name + self.name_suffixes[0].replace(NAME, name) + self._arguments(given) for name, given in calls]
        text = self.prefixes[0] + (self.joiner or self.suffix + self.prefixes[0]).join(written) + self.suffix
        return text.translate({ord(ID): "0", ord(NUMBER): "0", ord(GAP): "\n"})

    def _arguments(self, arguments: Any) -> str:
        if isinstance(arguments, str):  # A limit cut the call short.
            return arguments
        if not (members := self.members):
            return json.dumps(arguments, ensure_ascii=False)
        return members.separator.join(self._members(members, arguments))

    def _members(self, members: MemberFormat, arguments: Mapping[str, Any]) -> Iterator[str]:
        for key, value in arguments.items():
            if members.text and isinstance(value, str):
                yield members.key_start + key + value.join(members.text)
            else:
                is_constant = self.notation.has_python_strings and isinstance(value, bool | None)
                literal = repr(value) if is_constant else json.dumps(value, ensure_ascii=False)
                yield members.key_start + key + members.openings[0] + literal + members.closing


HERMES = CallFormat(
    (CALL + '\n{"name": "',), ('", "arguments": ',), f'}}\n{END_CALL}{GAP}{CALL}\n{{"name": "', "}\n" + END_CALL
)
# Llama 3's format has no tag, so a call can only be recognised at the start of an answer.
LLAMA = CallFormat(('{"name": "',), ('", "parameters": ',), '}; {"name": "', "}")


class Markup(NamedTuple):
    """How a model marks its tool calls, its reasoning and its text."""

    calls: CallFormat = HERMES
    thought: tuple[str, str] = (THINK, END_THINK)  # the opening and the closing of reasoning
    # With channels, as in Harmony, an answer is a series of parts, and text has an opening and a closing too.
    text_openings: tuple[str, ...] = ()
    text_closing: str = ""

    def closed_by_tokens(self, added_tokens: Container[str]) -> "Markup":
        """A copy in which a closing tag that has its own token is matched only by that token, not by its text."""
        markup = self
        for tag in {found[0] for closing in (self.thought[1], self.text_closing) if (found := TAG.match(closing))}:
            if tag in added_tokens:
                markup = _replaced(markup, tag, TOKEN_MARK + tag)
        return markup

    def text_marks(self, thinks: bool) -> list[str]:
        return [*(self.thought if thinks else ()), *self.text_openings, self.text_closing]

    def marks(self) -> list[str]:
        form, members = self.calls, self.calls.members or MemberFormat("", (), "", "")
        frame = [*form.prefixes, *form.name_suffixes, form.joiner or "", form.suffix, form.notation.quote, PYTHON_TAG]
        arguments = [members.key_start, *members.openings, members.closing, members.separator, *(members.text or ())]
        return self.text_marks(thinks=True) + frame + arguments


# Whether an answer begins with reasoning. "unexpected": the model shows no sign of being able to think.
# "open": the prompt already ends in the opening tag.
Thinking = Literal["never", "unexpected", "optional", "open"]


class AnswerFormat(NamedTuple):
    """The markup that the answer to one prompt may have, and the state in which that answer begins."""

    thinking: Thinking = "never"
    markup: Markup = Markup()
    continues_text: bool = False  # whether the answer continues a message
    open_fence: str = ""  # the fence of the Markdown code block that the continued message ends in


def fixed_prefix(frame: str) -> str:
    return re.split(f"[{NAME}-{_END_OPTIONAL}]", frame)[0]


def optional(frame: str) -> str:
    return _OPTIONAL + frame + _END_OPTIONAL


def unmarked(text: str) -> str:
    """The text without the `TOKEN_MARK` of any tag."""
    return re.sub(rf"{TOKEN_MARK}(?=[<\[])", "", text) if TOKEN_MARK in text else text


def _replaced(value: Any, old: str, new: str) -> Any:
    """A copy of nested tuples, with a replacement made in every string."""
    if not isinstance(value, tuple):
        return value.replace(old, new) if isinstance(value, str) else value
    parts = [_replaced(each, old, new) for each in value]
    return tuple(parts) if type(value) is tuple else type(value)(*parts)


def pattern_of(frame: str, name: str = "") -> str:
    """The regex for a frame, valid for Python and llguidance. `name` is the regex for the function's name."""
    varying = _PLACEHOLDER_PATTERNS | {NAME: name}
    return "".join(varying.get(character) or escape(character) for character in frame)


def escape(text: str) -> str:
    """Escapes text for a regex. `re.escape` would escape characters that llguidance wants bare."""
    return re.sub(r"[\x00-\x1f\x7f$(-+./?[-^{-}]", lambda found: f"\\x{ord(found[0]):02x}", text)


def llama_headers(name: str) -> list[str]:
    """The ways in which models write a Llama-format call up to its arguments, without whitespace."""
    kinds, keys = ("", '"type":"function",'), ("arguments", "parameters")
    return [f'{{{kind}"name":"{name}","{key}":' for kind in kinds for key in keys]


def llama_header_pattern(names: Iterable[str]) -> str:
    """A regex for the `llama_headers` of these names, with whitespace. Group 1 is the name."""
    kind = ANY_WHITESPACE.join(['(?:"type"', ":", '"function"', ",", ")?"])
    name = '"(' + "|".join(map(escape, names)) + ')"'
    return ANY_WHITESPACE.join([r"\{", kind + '"name"', ":", name, ",", '"(?:arguments|parameters)"', ":"])
