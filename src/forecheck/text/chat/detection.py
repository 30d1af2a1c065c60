"""Works out a model's markup from what its template writes for a made-up answer."""

import itertools
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any

from forecheck.text.chat import probes
from forecheck.text.chat.messages import Message
from forecheck.text.chat.probes import IDS, KEYS, NAMES, TEXT, THOUGHT, VALUE, calling
from forecheck.text.chat.results import in_call_order
from forecheck.text.chat.template import ChatTemplate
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
    CallFormat,
    Dialect,
    Markup,
    Members,
    Notation,
)
from forecheck.text.structured.parser import AnswerParser
from forecheck.text.structured.settings import check_structure

_WORD = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
_LOOSE_JSON = Notation("," + GAP, ":" + GAP)
_NUMBER = 73829
_OTHERS = [_NUMBER, True, [_NUMBER], {VALUE: _NUMBER}]
_THINKING = {"enable_thinking": True}
_TEACHES_HERMES = re.compile(rf"{CALL}\s*\{{.*arguments", re.DOTALL)
_INSTRUCTS = re.compile("call|invok|respond|reply|answer|output|format", re.IGNORECASE)

# These templates list the tools, but leave it to their users to write the calls. Each is known by words of its own.
_UNWRITTEN = {
    "<|tool_call|>": CallFormat(
        tuple(f'{tag}[{{"name": "' for tag in ("<|tool_call|>", CALL)), ('", "arguments": ',), '}, {"name": "', "}]"
    ),
    "List of tools: ": CallFormat(
        ("<|tool_call_start|>[",),
        ("(",),
        "), ",
        ")]<|tool_call_end|>",
        Notation(has_python_constants=True, has_python_strings=True),
        Members("", ("=",), "", ", "),
    ),
}


class Detection:
    """Each form is believed only if the parser reads the template's own answer back with it."""

    def __init__(
        self, template: ChatTemplate, end_spellings: Collection[str], has_token: Callable[[str], bool]
    ) -> None:
        self._template, self._ends, self._has_token = template, end_spellings, has_token
        self._opening = self._after_question([], opens_turn=True)

    @cached_property
    def markup(self) -> Markup:
        if self._own_calls is None:
            return Markup((self.lists_tools and self._cued) or HERMES, self._thought_marks)
        markup = self._prose._replace(calls=self._own_calls)
        return _as_gpt_oss_writes(markup) if "<|channel|>final<|message|>" in markup.text_openings else markup

    @property
    def writes_calls(self) -> bool:
        return self._own_calls is not None

    @cached_property
    def lists_tools(self) -> bool:
        """Not if the list leaves the model without a format for its calls."""
        has_format = self.writes_calls or self._cued or _TEACHES_HERMES.search(self._listing)
        return bool(has_format) and NAMES[0] in self._listing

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
        plain = self._shown(calling(content=TEXT))
        if (re.search(r"tool_calls|function_call\b", source) and "arguments" in source) or (
            self._shown(calling(one, content=TEXT)) not in ("", plain)
        ):
            return "a trial call does not come out with its name and its arguments"
        without_tools = probes.attempt(self._template, [probes.ASKED])
        if NAMES[0] in self._listing and len(_INSTRUCTS.findall(self._listing)) > len(
            _INSTRUCTS.findall(without_tools)
        ):
            return "it only describes that format in words"
        return None

    @cached_property
    def needs_own_ids(self) -> bool:
        """Whether it looks up calls by ids that the model never sees, or names a call's function only by its id."""

        def shown(ids: Sequence[str]) -> str:
            results = [{"role": "tool", "tool_call_id": each, "content": probes.RESULT} for each in ids]
            return self._after_question([calling({}, {}), *results])

        in_order = shown(IDS)
        return self._names_by_id or (IDS[0] not in in_order and in_order != shown(IDS[::-1]))

    @cached_property
    def _names_by_id(self) -> bool:
        """Kimi's models call by ids such as `functions.weather:0`, which some of their templates take for granted."""
        shown = self._after_question([calling({})])
        return NAMES[0] not in shown and f"{IDS[0]}<|tool_call_argument_begin|>" in shown

    @cached_property
    def _listing(self) -> str:
        return probes.attempt(self._template, [probes.ASKED], probes.TOOLS)

    @cached_property
    def can_think(self) -> bool:
        opening = self._prose.thought[0]
        return bool(self._thought) or opening[1:] in self._template.source or self._has_token(opening)

    @cached_property
    def takes_thinking_parts(self) -> bool:
        return THOUGHT not in self._after_question([_thinking(content=TEXT)]) and THOUGHT in self._thought_and_text

    def _after_question(self, messages: list[Message], opens_turn: bool = False) -> str:
        shown = probes.attempt(self._template, [probes.ASKED, *messages], probes.TOOLS, _THINKING, opens_turn)
        return shown.rpartition(probes.QUESTION)[2]

    def _shown(self, answer: Message) -> str:
        """Some templates refuse an answer without reasoning."""
        (answer,) = in_call_order([answer], self._names_by_id)
        return self._after_question([answer]) or self._after_question([{"reasoning_content": ""} | answer])

    @cached_property
    def _thought_and_text(self) -> str:
        parts = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": TEXT}]
        shown = self._after_question([_thinking(content=TEXT)])
        # A template that knows no parts may print the list.
        in_parts = "" if THOUGHT in shown else self._after_question([calling(content=parts)])
        return in_parts if THOUGHT in in_parts and "type" not in in_parts else shown

    @cached_property
    def _thought(self) -> tuple[str, str] | None:
        ways = [self._shown(_thinking({}, content=content)) for content in ("", None)]
        with_calls = min(filter(None, ways), key=len, default="")
        shown = self._thought_and_text if THOUGHT in self._thought_and_text else with_calls
        before, found, after = shown.partition(THOUGHT)
        tags = list(TAG.finditer(before))
        if not (found and tags and (closing := TAG.match(after.lstrip()))):
            return None
        opening = before[len(self._opening) :].strip() if before.startswith(self._opening) else ""
        # Otherwise the prompt holds the opening, whose last tag may be one that ends every header.
        endings = (before[tag.start() :].strip() for tag in reversed(tags))
        opening = opening or next(ending for ending in endings if before.count(ending) == 1)
        # With channels, the header of the next part follows. That is what text and calls do not share.
        between, plain = after.partition(TEXT)[0], self._shown(calling(content=TEXT)).partition(TEXT)[0]
        own = between.removesuffix(plain.removeprefix(self._opening))
        if own == between or not TAG.search(own):
            own = _common_start(between, with_calls.partition(THOUGHT)[2]) if shown != with_calls else ""
        return opening, own.strip() if own.lstrip().startswith(closing[0]) else closing[0]

    @cached_property
    def _thought_marks(self) -> tuple[str, str]:
        is_mistral = "[THINK]" in self._template.source or (self._has_token("[THINK]") and not self._has_token(THINK))
        return self._thought or (("[THINK]", "[/THINK]") if is_mistral else (THINK, END_THINK))

    @cached_property
    def _prose(self) -> Markup:
        """All but the calls."""
        markup, calls = Markup(thought=self._thought_marks), self._calls({})
        opening, found, ending = self._answer(calling(content=TEXT)).partition(TEXT)
        if not (found and TAG.search(opening)) or any(mark in opening for mark in markup.thought):
            return markup
        # Text is closed by what comes before the end of the turn, or else between it and a call.
        between = self._answer(calling({}, content=TEXT)).partition(TEXT)[2].partition(NAMES[0])[0]
        closing = between.removesuffix(calls.partition(NAMES[0])[0])
        if (shared := _common_end(ending, calls)).strip() and ending != shared:
            closing = ending.removesuffix(shared)
        if not TAG.search(closing := closing or (self._thought or ("", ""))[1]):
            return markup
        return markup._replace(text_openings=(opening.strip(),), text_closing=closing.strip())

    def _answer(self, message: Message) -> str:
        """What the model would have written for it, after any empty thought."""
        (opening, closing), shown = map(re.escape, self._thought_marks), self._shown(message)
        prompt = re.sub(rf"{opening}\s*(?:{closing}\s*)?\Z", "", self._opening).rstrip()
        rest = shown[len(_common_start(prompt, shown)) :]
        if not shown.startswith(prompt) and prompt.endswith(">"):  # It has instructions for this turn alone.
            rest = rest.removeprefix(_words(prompt)[-1])
        return re.sub(rf"\A\s*(?:(?:{opening}\s*)?{closing}\s*)?", "", rest)

    def _calls(self, *arguments: Mapping[str, Any]) -> str:
        """The whole turn. Some templates write calls only beside no content, or only from text."""
        ways = [
            calling(*own, content=content)
            for own in (arguments, [*map(json.dumps, arguments)])
            for content in ("", None)
        ]
        answers = [shown for way in ways[:2] if NAMES[0] in (shown := self._answer(way))]
        return min(
            answers or [shown for way in ways[2:] if NAMES[0] in (shown := self._answer(way))], key=len, default=""
        )

    def _written(self, *arguments: Mapping[str, Any]) -> str:
        """Up to where the model would stop."""
        shown, ending = self._calls(*arguments).rstrip(), self._shown(calling(content=TEXT)).partition(TEXT)[2].strip()
        if (shared := _common_end(shown, ending)).strip():
            shown = shown.removesuffix(shared)
        elif ending:  # A turn with calls ends in a tag of its own.
            shown = re.sub(rf"({TAG.pattern})\Z", "", shown)
        last = max(shown.rfind(word) for word in (*NAMES, *KEYS))
        places = [place for end in filter(None, [*self._ends, ending]) if (place := shown.find(end, last)) >= 0]
        return shown[: min(places, default=None)].strip()

    @cached_property
    def _own_calls(self) -> CallFormat | None:
        one, two = {KEYS[0]: VALUE}, dict.fromkeys(KEYS, VALUE)
        first, name, rest = self._written(one).partition(NAMES[0])
        if not name or VALUE not in rest:
            return None
        form = self._json_calls(first, rest) or self._member_calls(first, self._written(two))
        if form is None:
            return None
        between = self._written(one, one).partition(VALUE)[2].partition(NAMES[1])
        arguments_end = len(rest.partition(VALUE)[2]) - len(form.last)
        form = _generalised(form._replace(next=between[0][arguments_end:] if between[1] else None))
        if form[:2] == LLAMA[:2]:
            return LLAMA
        has_mark = self._prose.text_openings or form.firsts[0][:1] not in '{"'
        return form if has_mark and self._reads_back(form) else None

    def _json_calls(self, first: str, rest: str) -> CallFormat | None:
        found = re.fullmatch(rf'(.*?)\{{(\s*)"{KEYS[0]}":( ?)"{VALUE}"\s*\}}(.*)', rest, re.DOTALL)
        if not found:
            return None
        middle, indentation, blank, last = found.groups()
        notation = Notation(is_loose=True) if indentation else Notation() if blank else _LOOSE_JSON
        return CallFormat((first,), (middle,), None, last, notation)

    def _member_calls(self, first: str, with_two: str) -> CallFormat | None:
        found = re.search(rf"{NAMES[0]}(.*){KEYS[0]}(.*){VALUE}(.*){KEYS[1]}.*{VALUE}(.*)", with_two, re.DOTALL)
        if not found:
            return None
        head, text_opening, between, tail = found.groups()
        key_start = _common_end(head, between)
        text_closing = _common_start(between.removesuffix(key_start), tail)
        separator, last = between.removesuffix(key_start).removeprefix(text_closing), tail.removeprefix(text_closing)
        # Each other type of value, with what stands around it.
        others = [self._written({KEYS[0]: value}).partition(KEYS[0])[2].removesuffix(last) for value in _OTHERS]
        openings = [re.split(rf"{_NUMBER}|[Tt]rue|\[\s*{_NUMBER}|\{{\W*{VALUE}", shown)[0] for shown in others]
        closing = others[0].partition(str(_NUMBER))[2]
        quote = text_opening.removeprefix(openings[0])
        is_quoted = bool(quote) and text_closing == quote + closing
        notation = Notation(has_python_constants=True, has_python_strings=quote in ("'", '"') or "'" in others[3])
        if is_quoted and not notation.has_python_strings:
            notation = Notation(separator, openings[0], has_python_constants=True, quote=quote)
        text = None if is_quoted else (text_opening, text_closing)
        members = Members(
            key_start, tuple(dict.fromkeys(openings)), closing, separator, text, "CDATA" in self._template.source
        )
        is_sound = last and text_closing and all(openings)
        return (
            CallFormat((first,), (head.removesuffix(key_start),), None, last, notation, members) if is_sound else None
        )

    def _reads_back(self, form: CallFormat) -> bool:
        types = ["string", "integer", "boolean", "array", "object"]
        first = {f"{KEYS[0]}{kind}": value for kind, value in sorted(zip(types, [VALUE, *_OTHERS], strict=True))}
        parameters = {"properties": {f"{KEYS[0]}{kind}": {"type": kind} for kind in types}}
        tools = [{"type": "function", "function": {"name": name, "parameters": parameters}} for name in NAMES]
        sent: list[Any] = [first, {f"{KEYS[0]}string": VALUE}][: 2 if form.next else 1]
        parser = AnswerParser(check_structure({"tools": tools}), Dialect(markup=self._prose._replace(calls=form)))
        read = [(part.name, part.arguments) for part in parser.push(self._written(*sent), True).tool_calls]
        return read == list(zip(NAMES, map(json.dumps, sent), strict=False))

    @cached_property
    def _cued(self) -> CallFormat | None:
        return next((form for cue, form in _UNWRITTEN.items() if cue in self._template.source), None)


def _thinking(*arguments: Mapping[str, Any], **fields: Any) -> Message:
    return calling(*arguments, reasoning_content=THOUGHT, thinking=THOUGHT, reasoning=THOUGHT, **fields)


def _generalised(form: CallFormat) -> CallFormat:
    def frame(text: str) -> str:
        text = re.sub("|".join(IDS), ID, re.sub("|".join(NAMES), NAME, text))
        return re.sub(r"(?<=[:\"])[0-2](?=[\"<])", NUMBER, text)

    (first,), last, following = map(frame, form.firsts), frame(form.last), form.next and frame(form.next)
    # Models vary the blanks between two whole calls.
    if following and re.fullmatch(rf"{re.escape(last)}[ \n]{{0,2}}{re.escape(first)}", following):
        following = last + GAP + first
    # Command R+'s template breaks the line after "Action:", but the example in its prompt does not.
    firsts = tuple(dict.fromkeys([first, first.replace("Action:\n", "Action: ")]))
    return form._replace(firsts=firsts, middles=tuple(map(frame, form.middles)), next=following, last=last)


def _as_gpt_oss_writes(markup: Markup) -> Markup:
    """Harmony allows a message's header in more forms than its template writes."""
    kinds = [f"{kind}<|message|>" for kind in ("", " json", " <|constrain|>json", "<|constrain|>json")]
    firsts = [*markup.calls.firsts, *(f"<|channel|>{each} to=functions." for each in ("commentary", "analysis"))]
    middles = [*markup.calls.middles, *map("".join, itertools.product(["", "<|channel|>commentary"], kinds))]
    openings = [*(f"<|channel|>final{kind}" for kind in kinds), "<|channel|>commentary<|message|>"]
    calls = markup.calls._replace(firsts=tuple(firsts), middles=tuple(dict.fromkeys(middles)), notation=_LOOSE_JSON)
    return markup._replace(calls=calls, text_openings=tuple(openings))


def _words(text: str) -> list[str]:
    return _WORD.findall(text)


def _common_start(first: str, second: str) -> str:
    """It never ends inside a word or a tag."""
    return "".join(commonprefix([_words(first), _words(second)]))  # noqa: RUF071


def _common_end(first: str, second: str) -> str:
    return "".join(reversed(commonprefix([_words(first)[::-1], _words(second)[::-1]])))  # noqa: RUF071
