"""Detects a model's markup for reasoning and tool calls, by rendering made-up answers with its chat template."""

import itertools
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any

from forecheck.text.chat import probes
from forecheck.text.chat.messages import Message
from forecheck.text.chat.probes import IDS, KEYS, NAMES, TEXT, THOUGHT, USER_TURN, VALUE, assistant_turn, try_render
from forecheck.text.chat.template import ChatTemplate
from forecheck.text.chat.tool_results import in_call_order
from forecheck.text.structured.markup import (
    CALL,
    END_THINK,
    GAP,
    HERMES,
    ID,
    LLAMA,
    NAME,
    NUMBER,
    TAG,
    THINK,
    AnswerFormat,
    CallFormat,
    Markup,
    MemberFormat,
    Notation,
)
from forecheck.text.structured.parser import AnswerParser
from forecheck.text.structured.settings import check_structure

_WORD = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
_LOOSE_JSON = Notation("," + GAP, ":" + GAP)
_NUMBER = 73829
_NON_STRINGS = [_NUMBER, True, [_NUMBER], {VALUE: _NUMBER}]
_THINKING = {"enable_thinking": True}
_TEACHES_HERMES = re.compile(rf"{CALL}\s*\{{.*arguments", re.DOTALL)
_INSTRUCTION_WORDS = re.compile("call|invok|respond|reply|answer|output|format", re.IGNORECASE)

# Call formats of templates that list the tools but never write a call, keyed by a string that identifies the template.
_KNOWN_FORMATS = {
    "<|tool_call|>": CallFormat(
        tuple(f'{tag}[{{"name": "' for tag in ("<|tool_call|>", CALL)), ('", "arguments": ',), '}, {"name": "', "}]"
    ),
    "List of tools: ": CallFormat(
        ("<|tool_call_start|>[",),
        ("(",),
        "), ",
        ")]<|tool_call_end|>",
        Notation(has_python_constants=True, has_python_strings=True),
        MemberFormat("", ("=",), "", ", "),
    ),
}


class FormatDetection:
    """The markup that one template writes. A call format counts only if it parses the template's own calls."""

    def __init__(
        self, template: ChatTemplate, end_spellings: Collection[str], has_token: Callable[[str], bool]
    ) -> None:
        self._template, self._end_spellings, self._has_token = template, end_spellings, has_token
        self._generation_prompt = self._after_question([], add_generation_prompt=True)

    @cached_property
    def markup(self) -> Markup:
        if self._call_format is None:
            return Markup((self.lists_tools and self._known_format) or HERMES, self._thought_marks)
        markup = self._text_markup._replace(calls=self._call_format)
        return _with_harmony_variants(markup) if "<|channel|>final<|message|>" in markup.text_openings else markup

    @property
    def writes_calls(self) -> bool:
        return self._call_format is not None

    @cached_property
    def lists_tools(self) -> bool:
        """Whether the template lists the tools, and the model then also has a known format for calling them."""
        has_format = self.writes_calls or self._known_format or _TEACHES_HERMES.search(self._tools_prompt)
        return bool(has_format) and NAMES[0] in self._tools_prompt

    @cached_property
    def foreign_calls(self) -> str | None:
        """Describes the template's format for calls, if it has one that is not understood."""
        if self.writes_calls or self.lists_tools:
            return None
        one = {KEYS[0]: VALUE}
        if VALUE in (written := self._written(one)):
            for word, placeholder in ((NAMES[0], "NAME"), (KEYS[0], "PARAMETER"), (VALUE, "VALUE")):
                written = written.replace(word, placeholder)
            return f"it writes {written!r:.300}"
        source = self._template.source
        plain = self._render_turn(assistant_turn(content=TEXT))
        if (re.search(r"tool_calls|function_call\b", source) and "arguments" in source) or (
            self._render_turn(assistant_turn(one, content=TEXT)) not in ("", plain)
        ):
            return "a trial call does not come out with its name and its arguments"
        added_words = len(_INSTRUCTION_WORDS.findall(self._tools_prompt))
        added_words -= len(_INSTRUCTION_WORDS.findall(try_render(self._template, [USER_TURN])))
        if NAMES[0] in self._tools_prompt and added_words > 0:
            return "it only describes that format in words"
        return None

    @cached_property
    def needs_generated_ids(self) -> bool:
        """Whether calls need generated ids: the template looks them up by hidden ids, or names functions by id."""

        def shown(ids: Sequence[str]) -> str:
            results = [{"role": "tool", "tool_call_id": each, "content": probes.RESULT} for each in ids]
            return self._after_question([assistant_turn({}, {}), *results])

        in_order = shown(IDS)
        return self._names_by_id or (IDS[0] not in in_order and in_order != shown(IDS[::-1]))

    @cached_property
    def _names_by_id(self) -> bool:
        """Whether a call's function appears only in its id, such as Kimi's `functions.weather:0`."""
        shown = self._after_question([assistant_turn({})])
        return NAMES[0] not in shown and f"{IDS[0]}<|tool_call_argument_begin|>" in shown

    @cached_property
    def _tools_prompt(self) -> str:
        return try_render(self._template, [USER_TURN], probes.TOOLS)

    @cached_property
    def can_think(self) -> bool:
        opening = self._text_markup.thought[0]
        return bool(self._printed_marks) or opening[1:] in self._template.source or self._has_token(opening)

    @cached_property
    def takes_thinking_parts(self) -> bool:
        from_field = self._after_question([_thought_turn(content=TEXT)])
        return THOUGHT not in from_field and THOUGHT in self._thought_and_text

    def _after_question(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        shown = try_render(self._template, [USER_TURN, *messages], probes.TOOLS, _THINKING, add_generation_prompt)
        return shown.rpartition(probes.QUESTION)[2]

    def _render_turn(self, answer: Message) -> str:
        """Renders one answer after the probe question. Retries with empty reasoning, which some templates require."""
        (answer,) = in_call_order([answer], self._names_by_id)
        return self._after_question([answer]) or self._after_question([{"reasoning_content": ""} | answer])

    @cached_property
    def _thought_and_text(self) -> str:
        parts = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": TEXT}]
        shown = self._after_question([_thought_turn(content=TEXT)])
        # A template that knows no parts may print the list.
        in_parts = "" if THOUGHT in shown else self._after_question([assistant_turn(content=parts)])
        return in_parts if THOUGHT in in_parts and "type" not in in_parts else shown

    @cached_property
    def _printed_marks(self) -> tuple[str, str] | None:
        """The marks that open and close reasoning, or None if the template never prints reasoning."""
        ways = [self._render_turn(_thought_turn({}, content=content)) for content in ("", None)]
        with_calls = min(filter(None, ways), key=len, default="")
        shown = self._thought_and_text if THOUGHT in self._thought_and_text else with_calls
        before, found, after = shown.partition(THOUGHT)
        tags = list(TAG.finditer(before))
        if not (found and tags and (closing := TAG.match(after.lstrip()))):
            return None
        opening = before[len(self._generation_prompt) :].strip() if before.startswith(self._generation_prompt) else ""
        # Otherwise the opening is in the generation prompt, whose last tag may be one that ends every header.
        endings = (before[tag.start() :].strip() for tag in reversed(tags))
        opening = opening or next(ending for ending in endings if before.count(ending) == 1)
        # With channels, the next part's header follows. The closing is what comes before both text and calls.
        between, plain = after.partition(TEXT)[0], self._render_turn(assistant_turn(content=TEXT)).partition(TEXT)[0]
        own = between.removesuffix(plain.removeprefix(self._generation_prompt))
        if own == between or not TAG.search(own):
            own = _common_prefix(between, with_calls.partition(THOUGHT)[2]) if shown != with_calls else ""
        return opening, own.strip() if own.lstrip().startswith(closing[0]) else closing[0]

    @cached_property
    def _thought_marks(self) -> tuple[str, str]:
        is_mistral = "[THINK]" in self._template.source or (self._has_token("[THINK]") and not self._has_token(THINK))
        return self._printed_marks or (("[THINK]", "[/THINK]") if is_mistral else (THINK, END_THINK))

    @cached_property
    def _text_markup(self) -> Markup:
        """The markup of reasoning and text, with the default call format."""
        markup, calls = Markup(thought=self._thought_marks), self._render_calls({})
        opening, found, ending = self._generated_text(assistant_turn(content=TEXT)).partition(TEXT)
        if not (found and TAG.search(opening)) or any(mark in opening for mark in markup.thought):
            return markup
        # Text is closed by what comes before the end of the turn, or else between it and a call.
        between = self._generated_text(assistant_turn({}, content=TEXT)).partition(TEXT)[2].partition(NAMES[0])[0]
        closing = between.removesuffix(calls.partition(NAMES[0])[0])
        if (shared := _common_suffix(ending, calls)).strip() and ending != shared:
            closing = ending.removesuffix(shared)
        if not TAG.search(closing := closing or (self._printed_marks or ("", ""))[1]):
            return markup
        return markup._replace(text_openings=(opening.strip(),), text_closing=closing.strip())

    def _generated_text(self, message: Message) -> str:
        """What the model would have generated for the message, after any empty reasoning block."""
        (opening, closing), shown = map(re.escape, self._thought_marks), self._render_turn(message)
        prompt = re.sub(rf"{opening}\s*(?:{closing}\s*)?\Z", "", self._generation_prompt).rstrip()
        rest = shown[len(_common_prefix(prompt, shown)) :]
        if not shown.startswith(prompt) and prompt.endswith(">"):  # The prompt has instructions for this turn alone.
            rest = rest.removeprefix(_words(prompt)[-1])
        return re.sub(rf"\A\s*(?:(?:{opening}\s*)?{closing}\s*)?", "", rest)

    def _render_calls(self, *arguments: Mapping[str, Any]) -> str:
        """Renders a whole turn of calls. Some templates write calls only beside null content, or from JSON text."""
        ways = [
            assistant_turn(*own, content=content)
            for own in (arguments, [*map(json.dumps, arguments)])
            for content in ("", None)
        ]
        for group in (ways[:2], ways[2:]):
            if answers := [shown for way in group if NAMES[0] in (shown := self._generated_text(way))]:
                return min(answers, key=len)
        return ""

    def _written(self, *arguments: Mapping[str, Any]) -> str:
        """The text that the model would generate for calls with these arguments, up to its end token."""
        shown = self._render_calls(*arguments).rstrip()
        ending = self._render_turn(assistant_turn(content=TEXT)).partition(TEXT)[2].strip()
        if (shared := _common_suffix(shown, ending)).strip():
            shown = shown.removesuffix(shared)
        elif ending:  # A turn with calls ends in a tag of its own.
            shown = re.sub(rf"({TAG.pattern})\Z", "", shown)
        last = max(shown.rfind(word) for word in (*NAMES, *KEYS))
        ends = [at for end in filter(None, [*self._end_spellings, ending]) if (at := shown.find(end, last)) >= 0]
        return shown[: min(ends, default=None)].strip()

    @cached_property
    def _call_format(self) -> CallFormat | None:
        """The call format that the template writes, or None if it writes none that can be parsed."""
        one, two = {KEYS[0]: VALUE}, dict.fromkeys(KEYS, VALUE)
        first, name, rest = self._written(one).partition(NAMES[0])
        if not name or VALUE not in rest:
            return None
        form = self._json_format(first, rest) or self._member_format(first, self._written(two))
        if form is None:
            return None
        between = self._written(one, one).partition(VALUE)[2].partition(NAMES[1])
        arguments_end = len(rest.partition(VALUE)[2]) - len(form.suffix)
        form = _with_placeholders(form._replace(joiner=between[0][arguments_end:] if between[1] else None))
        if form[:2] == LLAMA[:2]:
            return LLAMA
        has_mark = self._text_markup.text_openings or form.prefixes[0][:1] not in '{"'
        return form if has_mark and self._round_trips(form) else None

    def _json_format(self, first: str, rest: str) -> CallFormat | None:
        found = re.fullmatch(rf'(.*?)\{{(\s*)"{KEYS[0]}":( ?)"{VALUE}"\s*\}}(.*)', rest, re.DOTALL)
        if not found:
            return None
        middle, indentation, blank, last = found.groups()
        notation = Notation(is_loose=True) if indentation else Notation() if blank else _LOOSE_JSON
        return CallFormat((first,), (middle,), None, last, notation)

    def _member_format(self, first: str, with_two: str) -> CallFormat | None:
        """Detects a format that writes each argument separately, from a rendered call with two arguments."""
        found = re.search(rf"{NAMES[0]}(.*){KEYS[0]}(.*){VALUE}(.*){KEYS[1]}.*{VALUE}(.*)", with_two, re.DOTALL)
        if not found:
            return None
        head, text_opening, between, tail = found.groups()
        key_start = _common_suffix(head, between)
        text_closing = _common_prefix(between.removesuffix(key_start), tail)
        separator, last = between.removesuffix(key_start).removeprefix(text_closing), tail.removeprefix(text_closing)
        # Render a value of each other type, to see what stands around it.
        others = [self._written({KEYS[0]: value}).partition(KEYS[0])[2].removesuffix(last) for value in _NON_STRINGS]
        openings = [re.split(rf"{_NUMBER}|[Tt]rue|\[\s*{_NUMBER}|\{{\W*{VALUE}", shown)[0] for shown in others]
        closing = others[0].partition(str(_NUMBER))[2]
        quote = text_opening.removeprefix(openings[0])
        is_quoted = bool(quote) and text_closing == quote + closing
        notation = Notation(has_python_constants=True, has_python_strings=quote in ("'", '"') or "'" in others[3])
        if is_quoted and not notation.has_python_strings:
            notation = Notation(separator, openings[0], has_python_constants=True, quote=quote)
        text = None if is_quoted else (text_opening, text_closing)
        members = MemberFormat(
            key_start, tuple(dict.fromkeys(openings)), closing, separator, text, "CDATA" in self._template.source
        )
        head, is_sound = head.removesuffix(key_start), last and text_closing and all(openings)
        return CallFormat((first,), (head,), None, last, notation, members) if is_sound else None

    def _round_trips(self, form: CallFormat) -> bool:
        types = ["string", "integer", "boolean", "array", "object"]
        first = {f"{KEYS[0]}{kind}": value for kind, value in sorted(zip(types, [VALUE, *_NON_STRINGS], strict=True))}
        parameters = {"properties": {f"{KEYS[0]}{kind}": {"type": kind} for kind in types}}
        tools = [{"type": "function", "function": {"name": name, "parameters": parameters}} for name in NAMES]
        sent: list[Any] = [first, {f"{KEYS[0]}string": VALUE}][: 2 if form.joiner else 1]
        parser = AnswerParser(
            check_structure({"tools": tools}), AnswerFormat(markup=self._text_markup._replace(calls=form))
        )
        read = [(part.name, part.arguments) for part in parser.push(self._written(*sent), True).tool_calls]
        return read == list(zip(NAMES, map(json.dumps, sent), strict=False))

    @cached_property
    def _known_format(self) -> CallFormat | None:
        return next((form for cue, form in _KNOWN_FORMATS.items() if cue in self._template.source), None)


def _thought_turn(*arguments: Mapping[str, Any], **fields: Any) -> Message:
    return assistant_turn(*arguments, reasoning_content=THOUGHT, thinking=THOUGHT, reasoning=THOUGHT, **fields)


def _with_placeholders(form: CallFormat) -> CallFormat:
    """Replaces the probe's names, ids and numbers in a detected format by placeholders."""

    def frame(text: str) -> str:
        text = re.sub("|".join(IDS), ID, re.sub("|".join(NAMES), NAME, text))
        return re.sub(r"(?<=[:\"])[0-2](?=[\"<])", NUMBER, text)

    (first,), last, following = map(frame, form.prefixes), frame(form.suffix), form.joiner and frame(form.joiner)
    # Models vary the whitespace between two whole calls.
    if following and re.fullmatch(rf"{re.escape(last)}[ \n]{{0,2}}{re.escape(first)}", following):
        following = last + GAP + first
    # Command R+'s template breaks the line after "Action:", but the example in its prompt does not.
    prefixes = tuple(dict.fromkeys([first, first.replace("Action:\n", "Action: ")]))
    name_suffixes = tuple(map(frame, form.name_suffixes))
    return form._replace(prefixes=prefixes, name_suffixes=name_suffixes, joiner=following, suffix=last)


def _with_harmony_variants(markup: Markup) -> Markup:
    """Adds the other message headers that Harmony allows and gpt-oss writes, though its template does not."""
    kinds = [f"{kind}<|message|>" for kind in ("", " json", " <|constrain|>json", "<|constrain|>json")]
    prefixes = [*markup.calls.prefixes, *(f"<|channel|>{each} to=functions." for each in ("commentary", "analysis"))]
    headers = map("".join, itertools.product(["", "<|channel|>commentary"], kinds))
    name_suffixes = tuple(dict.fromkeys([*markup.calls.name_suffixes, *headers]))
    openings = [*(f"<|channel|>final{kind}" for kind in kinds), "<|channel|>commentary<|message|>"]
    calls = markup.calls._replace(prefixes=tuple(prefixes), name_suffixes=name_suffixes, notation=_LOOSE_JSON)
    return markup._replace(calls=calls, text_openings=tuple(openings))


def _words(text: str) -> list[str]:
    return _WORD.findall(text)


def _common_prefix(first: str, second: str) -> str:
    """The common prefix of two texts, never ending inside a word or a tag."""
    return "".join(commonprefix([_words(first), _words(second)]))  # noqa: RUF071


def _common_suffix(first: str, second: str) -> str:
    return "".join(reversed(commonprefix([_words(first)[::-1], _words(second)[::-1]])))  # noqa: RUF071
