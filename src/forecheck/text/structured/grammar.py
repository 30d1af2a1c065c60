"""Writes the grammar of a whole answer: reasoning, text and tool calls. `parser.py` reads what it allows."""

from collections.abc import Iterator

from forecheck.text.structured import gbnf
from forecheck.text.structured.argument_rules import ArgumentRules
from forecheck.text.structured.call_triggers import PROSE, CallTrigger, triggers_in_text, triggers_in_thought
from forecheck.text.structured.loose_format import loose_format, with_lookahead
from forecheck.text.structured.markup import (
    ANY_WHITESPACE,
    GAP,
    LLAMA,
    PADDING,
    PYTHON_TAG,
    AnswerFormat,
    escape,
    llama_header_pattern,
    pattern_of,
)
from forecheck.text.structured.rules import ANYTHING, RuleSet, choice, frame, lexeme
from forecheck.text.structured.settings import StructureOptions
from forecheck.text.structured.value_rules import answer_value, punctuation


def answer_grammar(structure: StructureOptions, answer_format: AnswerFormat, is_loose: bool = True) -> str:
    """The grammar's Lark text. A loose one admits every valid spelling; otherwise it admits only the usual one."""
    rules = RuleSet()
    rules.define("start", _AnswerRules(rules, structure, answer_format, is_loose).start())
    return rules.text()


class _AnswerRules:
    """Writes the rules of one answer's grammar. Each method returns the body of a rule."""

    def __init__(
        self, rules: RuleSet, structure: StructureOptions, answer_format: AnswerFormat, is_loose: bool
    ) -> None:
        self._rules, self._structure, self._answer_format, self._is_loose = rules, structure, answer_format, is_loose
        self._markup, self._is_llama = answer_format.markup, answer_format.markup.calls == LLAMA
        self._form = (
            with_lookahead(loose_format(answer_format.markup.calls)) if is_loose else answer_format.markup.calls
        )
        self._arguments = {
            function.name: rules.add(ArgumentRules(rules, self._form, function).write())
            for function in structure.functions
        }
        # With channels, whitespace may belong to the start of a part.
        self._gap = GAP if self._markup.text_openings else ""
        if structure.functions:
            self._define_calls()

    def start(self) -> str:
        structure = self._structure
        if structure.must_call or structure.has_value:
            return self._required()
        return self._free_channels() if self._markup.text_openings else self._free_text()

    def _define_calls(self) -> None:
        """Defines `calls` (all the calls), `call` (from a name to the arguments' end) and `more` (what follows)."""
        form, several = self._form, self._structure.parallel_calls and self._form.joiner is not None
        if self._is_llama:
            # Use JSON's own lexemes, so that the lexer need not choose between a call and a value that begins alike.
            opening, comma, colon = (punctuation(form.notation, mark) for mark in "{,:")
            heads = {name: f"{_quoted(name)} {comma} {_quoted('parameters')} {colon}" for name in self._arguments}
            first = f"{opening} {_quoted('name')} {colon}"
            following = f"{frame((form.joiner or '').partition('{')[0])} {first}"
        else:
            heads = {name: choice(frame(name + each, name) for each in form.name_suffixes) for name in self._arguments}
            first, following = choice(map(frame, form.prefixes)), frame(form.joiner or "")
        self._rules.define("call", " | ".join(f"{heads[name]} {own}" for name, own in self._arguments.items()))
        self._rules.define(
            "more", f"({following} call)* {frame(form.suffix)}" if several else frame(form.suffix.rstrip(PADDING))
        )
        self._rules.define("calls", f"{choice(self._named_headers()) if self._gap else first + ' call'} more")

    def _named_headers(self) -> Iterator[str]:
        """Yields each call's header and name as one lexeme, since with channels a text's header begins alike."""
        prefixes = "|".join(map(self._pattern, self._form.prefixes))
        for name, arguments in self._arguments.items():
            name_suffixes = "|".join(pattern_of(name + each, escape(name)) for each in self._form.name_suffixes)
            yield f"/({prefixes})({name_suffixes})/ {arguments}"

    def _required(self) -> str:
        """The start rule where a value or calls are required. Only reasoning may come before them."""
        structure, markup, thinking = self._structure, self._markup, self._answer_format.thinking
        bodies = ["calls"] * bool(structure.functions)
        if self._answer_format.continues_text and markup.text_closing:
            bodies = [f"{lexeme(markup.text_closing)} {body}" for body in bodies]
        if not structure.must_call:
            bodies.append(f"{self._text_opening()} {self._value()}")
        body = choice(bodies)
        if thinking in ("never", "unexpected"):
            return body
        opening = "" if thinking == "open" else self._pattern(markup.thought[0])
        thought = self._thought_then(opening, ("" if self._gap else r"/[ \n]{1,4}/? ") + body, may_end=False)
        return choice([thought, body]) if opening else thought

    def _value(self) -> str:
        structure = self._structure
        if structure.json_schema is None:
            return gbnf.add_rules(self._rules, structure.grammar or "")
        beside = LLAMA.notation if structure.functions and self._is_llama else None
        return answer_value(self._rules, structure.json_schema, structure.is_strict, beside, self._is_loose)

    def _free_text(self) -> str:
        """The start rule where calls are optional: any text, until a call has begun."""
        markup, thinking, not_text = self._markup, self._answer_format.thinking, []
        opening = "" if thinking == "open" else (ANY_WHITESPACE * (thinking == "optional")) + escape(markup.thought[0])
        if thinking in ("optional", "unexpected"):
            not_text.append(opening)
        calls = []
        if self._is_llama:
            tag = ANY_WHITESPACE + escape(PYTHON_TAG)
            not_text += [tag, ANY_WHITESPACE + llama_header_pattern(self._arguments)]
            calls.append(f"/{tag}/ calls")
            for name, arguments in self._arguments.items():
                calls.append(f"/{ANY_WHITESPACE}{llama_header_pattern([name])}{pattern_of(PADDING)}/ {arguments} more")
        limits = [f"~/{start}{ANYTHING}/" for start in not_text]
        body = choice([self._prose("", limits, triggers_in_text(markup, self._arguments)), *calls])
        if thinking == "never":
            return body
        thought = self._thought_then(opening, body, may_end=True)
        return choice([thought, body]) if opening else thought

    def _free_channels(self) -> str:
        """The start rule where calls are optional and the answer is a series of channels, as in Harmony."""
        markup, opening = self._markup, self._pattern(self._markup.thought[0])
        closed_text = self._rules.lazy(f"/{ANYTHING}{escape(markup.text_closing)}/")
        text, thought, any_text = self._text_opening(is_new=True), f"/{opening}/", f"/{ANYTHING}/"
        parts = f"({thought} {self._thought('')} | {text} {closed_text})* (calls | ({thought} | {text}) {any_text})"
        # Where text has a closing of its own, the end may follow that.
        parts = self._rules.add(f"{parts} | ({thought} {self._thought('')})? {text} {closed_text}")
        if self._answer_format.thinking == "open":
            return f"{any_text} | {self._thought('')} {parts}"
        return f"{any_text} | {closed_text} {parts}?" if self._answer_format.continues_text else parts

    def _text_opening(self, is_new: bool = False) -> str:
        openings = () if self._answer_format.continues_text and not is_new else self._markup.text_openings
        return choice(frame(self._gap + opening) for opening in openings) if openings else ""

    def _thought(self, opening: str) -> str:
        return self._rules.lazy(f"/{opening}{ANYTHING}{escape(self._markup.thought[1])}/")

    def _thought_then(self, opening: str, following: str, may_end: bool) -> str:
        """The rule for a reasoning block and then `following`, or for reasoning that a call cuts short."""
        triggers = triggers_in_thought(self._markup) if self._arguments else []
        return self._prose(opening, [], triggers, (self._markup.thought[1], self._rules.add(following)), may_end)

    def _prose(
        self,
        prefix: str,
        limits: list[str],
        triggers: list[CallTrigger],
        closing: tuple[str, str] | None = None,
        may_end: bool = True,
    ) -> str:
        """The rule for any text that begins with the pattern `prefix` and fits `limits`, and any calls after it.

        `closing` is a mark that ends the text, and the rule that follows it.
        """
        rules = self._rules
        after = {trigger: rules.new_name() for trigger in triggers}

        def ways(prefix: str, limits: list[str], begins_line: bool, fence: str = "") -> Iterator[str]:
            def text(*patterns: str) -> str:
                return rules.terminal(" & ".join([*(f"/{prefix}{pattern}/" for pattern in patterns), *limits]))

            if may_end:
                yield text(ANYTHING)
            if closing:
                yield f"{rules.lazy(text(ANYTHING + escape(closing[0])))} {closing[1]}"
            for trigger, name in after.items():
                marked = (pattern + escape(trigger.mark) for pattern in trigger.patterns_before(begins_line, fence))
                yield f"{rules.lazy(text(*marked))} {name}"

        for trigger, name in after.items():
            heads = "|".join(map(escape, trigger.heads))
            no_call = f"~/({heads}){ANYTHING}/" if heads else f"/({PROSE}{ANYTHING})?/"
            rest = trigger.rest if self._is_loose else self._usual_rest(trigger)
            # Only a call is worth drafting, so the usual spelling has no prose after a tag.
            prose = ways("", [no_call], begins_line=False) if self._is_loose else ()
            rules.define(name, choice([f"{frame(rest)} call more", *prose]))
        return choice(ways(prefix, limits, begins_line=True, fence=self._answer_format.open_fence))

    def _usual_rest(self, trigger: CallTrigger) -> str:
        prefixes = (first for first in self._form.prefixes if first.startswith(trigger.mark))
        return next(prefixes, trigger.mark).removeprefix(trigger.mark)

    def _pattern(self, mark: str) -> str:
        return pattern_of(self._gap + mark)


def _quoted(name: str) -> str:
    return lexeme(f'"{name}"')
