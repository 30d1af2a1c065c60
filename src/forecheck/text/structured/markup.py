"""How a model marks its thinking, its text and its tool calls.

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
# Tokenizers that have these often do not call them special.
_GEMMA_TAGS = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>')
TAGS = (THINK, END_THINK, CALL, END_CALL, PYTHON_TAG, RESULT, END_RESULT, *_GEMMA_TAGS)
TAG = re.compile(r"<[^<>\s=]+>|\[/?[A-Z_]+\]")

BLANKS = " \t\r\n"
ANY_BLANKS = r"[ \t\r\n]*"

# What varies in the text around a call: its function, its id, its number, and blanks that may be left out.
NAME, ID, NUMBER, GAP = "\0\1\2\3"
_VARYING = {ID: "[A-Za-z0-9_-]{1,40}", NUMBER: "[0-9]{1,4}", GAP: r"[ \n]{0,2}"}
# A loose format also has `optional` parts, and blanks: a few spaces, and then line breaks and an indentation. A small
# model that may not indent writes nonsense, and one that may do so without bound never stops.
PADDING, _OPTIONAL, _END_OPTIONAL = "\4\5\6"
_VARYING |= {PADDING: r"[ \t]{0,8}(?:(?:\r?\n){1,2}[ \t]{0,64})?", _OPTIONAL: "(?:", _END_OPTIONAL: ")?"}
# Unicode reserves this noncharacter for a program's own use.
TOKEN_MARK = "\ufdd0"


class Notation(NamedTuple):
    """How a value is written. The default is what `json.dumps` writes, and then all between two values is forced."""

    comma: str = ", "
    colon: str = ": "
    has_python_constants: bool = False  # besides JSON's
    has_python_strings: bool = False
    quote: str = ""  # around strings that have no escapes. Keys are then bare
    is_loose: bool = False  # whether every other valid spelling is allowed too, such as with other blanks


class Members(NamedTuple):
    """How arguments are written that are no JSON object: `key_start`, a key, an opening, its value and `closing`."""

    key_start: str
    openings: tuple[str, ...]  # some templates name the value's type there
    closing: str
    separator: str
    text: tuple[str, str] | None = None  # the opening and closing of a string, if that has no quotes
    has_cdata: bool = False  # whether such a string may be wrapped as in XML
    lookahead: str = ""  # the first character of the markup after an argument, if `closing` includes it


class CallFormat(NamedTuple):
    """One of `firsts`, a name, one of `middles`, and the arguments. Then comes `last`, or `next` and a name."""

    firsts: tuple[str, ...]
    middles: tuple[str, ...]
    next: str | None  # None if an answer has one call at most
    last: str
    notation: Notation = Notation()
    members: Members | None = None

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """For a template that does not. Each call is a name and its arguments."""
        written = [name + self.middles[0].replace(NAME, name) + self._arguments(arguments) for name, arguments in calls]
        text = self.firsts[0] + (self.next or self.last + self.firsts[0]).join(written) + self.last
        return text.translate({ord(ID): "0", ord(NUMBER): "0", ord(GAP): "\n"})

    def _arguments(self, arguments: Any) -> str:
        if isinstance(arguments, str):  # A limit cut the call short.
            return arguments
        if not (members := self.members):
            return json.dumps(arguments, ensure_ascii=False)
        return members.separator.join(self._members(members, arguments))

    def _members(self, members: Members, arguments: Mapping[str, Any]) -> Iterator[str]:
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
# It has no tag, so a call can only be known at the start of an answer.
LLAMA = CallFormat(('{"name": "',), ('", "parameters": ',), '}; {"name": "', "}")


class Markup(NamedTuple):
    calls: CallFormat = HERMES
    thought: tuple[str, str] = (THINK, END_THINK)
    # With channels, as in Harmony, an answer is a series of parts, and text has an opening and a closing too.
    text_openings: tuple[str, ...] = ()
    text_closing: str = ""

    def closed_by_tokens(self, added_tokens: Container[str]) -> "Markup":
        """Where the tag that closes a thought or a text has a token of its own, only that token closes it."""
        markup = self
        for tag in {found[0] for closing in (self.thought[1], self.text_closing) if (found := TAG.match(closing))}:
            if tag in added_tokens:
                markup = _replaced(markup, tag, TOKEN_MARK + tag)
        return markup

    def text_marks(self, thinks: bool) -> list[str]:
        return [*(self.thought if thinks else ()), *self.text_openings, self.text_closing]

    def marks(self) -> list[str]:
        form, members = self.calls, self.calls.members or Members("", (), "", "")
        frame = [*form.firsts, *form.middles, form.next or "", form.last, form.notation.quote, PYTHON_TAG]
        arguments = [members.key_start, *members.openings, members.closing, members.separator, *(members.text or ())]
        return self.text_marks(thinks=True) + frame + arguments


# "unexpected" is for a model that shows no sign of being able to think, and "open" for a prompt that ends in the tag.
Thinking = Literal["never", "unexpected", "optional", "open"]


class Dialect(NamedTuple):
    """The markup that may follow one prompt."""

    thinking: Thinking = "never"
    markup: Markup = Markup()
    is_in_text: bool = False  # whether the answer continues a message
    open_fence: str = ""  # of the block of code that the continued message ends in


def fixed_start(frame: str) -> str:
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
    """A regular expression, in Python's syntax and in llguidance's. `name` is one too."""
    varying = _VARYING | {NAME: name}
    return "".join(varying.get(character) or escape(character) for character in frame)


def escape(text: str) -> str:
    """`re.escape` puts a backslash before characters that llguidance wants bare."""
    return re.sub(r"[\x00-\x1f\x7f$(-+./?[-^{-}]", lambda found: f"\\x{ord(found[0]):02x}", text)


def bare_heads(name: str) -> list[str]:
    """A call in Llama's format up to its arguments, in each way that models write it, without the blanks."""
    kinds, keys = ("", '"type":"function",'), ("arguments", "parameters")
    return [f'{{{kind}"name":"{name}","{key}":' for kind in kinds for key in keys]


def bare_head_pattern(names: Iterable[str]) -> str:
    """Matches the `bare_heads` of these names, with blanks. Group 1 is the name."""
    kind = ANY_BLANKS.join(['(?:"type"', ":", '"function"', ",", ")?"])
    name = '"(' + "|".join(map(escape, names)) + ')"'
    return ANY_BLANKS.join([r"\{", kind + '"name"', ":", name, ",", '"(?:arguments|parameters)"', ":"])
