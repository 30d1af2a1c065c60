"""Writes the grammar of a whole answer. The parser reads what this allows."""

from collections.abc import Iterator

from forecheck.text.structured import gbnf
from forecheck.text.structured.argument_rules import ArgumentRules
from forecheck.text.structured.loose_format import loose_format, with_lookahead
from forecheck.text.structured.markup import (
    ANY_BLANKS,
    GAP,
    LLAMA,
    PADDING,
    PYTHON_TAG,
    Dialect,
    bare_head_pattern,
    escape,
    pattern_of,
)
from forecheck.text.structured.openings import PROSE, Opening, openings_in_text, openings_in_thought
from forecheck.text.structured.rules import ANYTHING, Rules, choice, frame, lexeme
from forecheck.text.structured.settings import Structure
from forecheck.text.structured.values import answer_value, punctuation


def answer_grammar(structure: Structure, dialect: Dialect, is_loose: bool = True) -> str:
    """A loose grammar admits every valid spelling. The other admits the usual one, so it dictates more tokens."""
    rules = Rules()
    rules.define("start", _AnswerRules(rules, structure, dialect, is_loose).start())
    return rules.text()


class _AnswerRules:
    def __init__(self, rules: Rules, structure: Structure, dialect: Dialect, is_loose: bool) -> None:
        self._rules, self._structure, self._dialect, self._is_loose = rules, structure, dialect, is_loose
        self._markup, self._is_llama = dialect.markup, dialect.markup.calls == LLAMA
        self._form = with_lookahead(loose_format(dialect.markup.calls)) if is_loose else dialect.markup.calls
        self._arguments = {
            function.name: rules.add(ArgumentRules(rules, self._form, function).write())
            for function in structure.functions
        }
        # With channels, a blank may belong to the start of a part.
        self._gap = GAP if self._markup.text_openings else ""
        if structure.functions:
            self._define_calls()

    def start(self) -> str:
        structure = self._structure
        if structure.must_call or structure.has_value:
            return self._bound()
        return self._free_parts() if self._markup.text_openings else self._free()

    def _define_calls(self) -> None:
        """`call` begins at a name, `more` at the end of the arguments, and `calls` is the whole."""
        form, several = self._form, self._structure.calls_several and self._form.next is not None
        if self._is_llama:
            # In JSON's own words, so that the lexer need not choose between a call and a value that begins alike.
            opening, comma, colon = (punctuation(form.notation, mark) for mark in "{,:")
            heads = {name: f"{_key(name)} {comma} {_key('parameters')} {colon}" for name in self._arguments}
            first = f"{opening} {_key('name')} {colon}"
            following = f"{frame((form.next or '').partition('{')[0])} {first}"
        else:
            heads = {name: choice(frame(name + middle, name) for middle in form.middles) for name in self._arguments}
            first, following = choice(map(frame, form.firsts)), frame(form.next or "")
        self._rules.define("call", " | ".join(f"{heads[name]} {own}" for name, own in self._arguments.items()))
        self._rules.define(
            "more", f"({following} call)* {frame(form.last)}" if several else frame(form.last.rstrip(PADDING))
        )
        self._rules.define("calls", f"{choice(self._named_headers()) if self._gap else first + ' call'} more")

    def _named_headers(self) -> Iterator[str]:
        """With channels, a call's header may begin as a text's does. So it is one lexeme, with the name."""
        firsts = "|".join(map(self._pattern, self._form.firsts))
        for name, arguments in self._arguments.items():
            middles = "|".join(pattern_of(name + middle, escape(name)) for middle in self._form.middles)
            yield f"/({firsts})({middles})/ {arguments}"

    def _bound(self) -> str:
        """Nothing but thinking may come before a value or calls."""
        structure, markup, thinking = self._structure, self._markup, self._dialect.thinking
        bodies = ["calls"] * bool(structure.functions)
        if self._dialect.is_in_text and markup.text_closing:
            bodies = [f"{lexeme(markup.text_closing)} {body}" for body in bodies]
        if not structure.must_call:
            bodies.append(f"{self._text_opening()} {self._value()}")
        body = choice(bodies)
        if thinking in ("never", "unexpected"):
            return body
        opening = "" if thinking == "open" else self._pattern(markup.thought[0])
        thought = self._thought_and(opening, ("" if self._gap else r"/[ \n]{1,4}/? ") + body, may_end=False)
        return choice([thought, body]) if opening else thought

    def _value(self) -> str:
        structure = self._structure
        if structure.json_schema is None:
            return gbnf.add_rules(self._rules, structure.grammar or "")
        beside = LLAMA.notation if structure.functions and self._is_llama else None
        return answer_value(self._rules, structure.json_schema, structure.is_strict, beside, self._is_loose)

    def _free(self) -> str:
        """Any text, until a call has begun."""
        markup, thinking, not_text = self._markup, self._dialect.thinking, []
        opening = "" if thinking == "open" else (ANY_BLANKS * (thinking == "optional")) + escape(markup.thought[0])
        if thinking in ("optional", "unexpected"):
            not_text.append(opening)
        calls = []
        if self._is_llama:
            tag = ANY_BLANKS + escape(PYTHON_TAG)
            not_text += [tag, ANY_BLANKS + bare_head_pattern(self._arguments)]
            calls.append(f"/{tag}/ calls")
            for name, arguments in self._arguments.items():
                calls.append(f"/{ANY_BLANKS}{bare_head_pattern([name])}{pattern_of(PADDING)}/ {arguments} more")
        limits = [f"~/{start}{ANYTHING}/" for start in not_text]
        body = choice([self._prose("", limits, openings_in_text(markup, self._arguments)), *calls])
        if thinking == "never":
            return body
        thought = self._thought_and(opening, body, may_end=True)
        return choice([thought, body]) if opening else thought

    def _free_parts(self) -> str:
        markup, opening = self._markup, self._pattern(self._markup.thought[0])
        said = self._rules.lazy(f"/{ANYTHING}{escape(markup.text_closing)}/")
        text, thought, any_text = self._text_opening(is_new=True), f"/{opening}/", f"/{ANYTHING}/"
        parts = f"({thought} {self._thought('')} | {text} {said})* (calls | ({thought} | {text}) {any_text})"
        # Where text has a closing of its own, the end may follow that.
        parts = self._rules.add(f"{parts} | ({thought} {self._thought('')})? {text} {said}")
        if self._dialect.thinking == "open":
            return f"{any_text} | {self._thought('')} {parts}"
        return f"{any_text} | {said} {parts}?" if self._dialect.is_in_text else parts

    def _text_opening(self, is_new: bool = False) -> str:
        openings = () if self._dialect.is_in_text and not is_new else self._markup.text_openings
        return choice(frame(self._gap + opening) for opening in openings) if openings else ""

    def _thought(self, opening: str) -> str:
        return self._rules.lazy(f"/{opening}{ANYTHING}{escape(self._markup.thought[1])}/")

    def _thought_and(self, opening: str, following: str, may_end: bool) -> str:
        """A thought and what is `following` it, unless a call ends the thought."""
        openings = openings_in_thought(self._markup) if self._arguments else []
        return self._prose(opening, [], openings, (self._markup.thought[1], self._rules.add(following)), may_end)

    def _prose(
        self,
        prefix: str,
        limits: list[str],
        openings: list[Opening],
        closing: tuple[str, str] | None = None,
        may_end: bool = True,
    ) -> str:
        """Any text that begins with the pattern `prefix` and fits the `limits`, and any calls after it.

        `closing` is a mark that ends the text, and the rule that follows it.
        """
        rules = self._rules
        after = {opening: rules.new_name() for opening in openings}

        def ways(prefix: str, limits: list[str], begins_line: bool, fence: str = "") -> Iterator[str]:
            def text(*patterns: str) -> str:
                return rules.terminal(" & ".join([*(f"/{prefix}{pattern}/" for pattern in patterns), *limits]))

            if may_end:
                yield text(ANYTHING)
            if closing:
                yield f"{rules.lazy(text(ANYTHING + escape(closing[0])))} {closing[1]}"
            for opening, name in after.items():
                marked = (pattern + escape(opening.mark) for pattern in opening.before(begins_line, fence))
                yield f"{rules.lazy(text(*marked))} {name}"

        for opening, name in after.items():
            heads = "|".join(map(escape, opening.heads))
            no_call = f"~/({heads}){ANYTHING}/" if heads else f"/({PROSE}{ANYTHING})?/"
            rest = opening.rest if self._is_loose else self._usual_rest(opening)
            # Only a call is worth guessing, so the usual spelling has no prose after a tag.
            prose = ways("", [no_call], begins_line=False) if self._is_loose else ()
            rules.define(name, choice([f"{frame(rest)} call more", *prose]))
        return choice(ways(prefix, limits, begins_line=True, fence=self._dialect.open_fence))

    def _usual_rest(self, opening: Opening) -> str:
        firsts = (first for first in self._form.firsts if first.startswith(opening.mark))
        return next(firsts, opening.mark).removeprefix(opening.mark)

    def _pattern(self, mark: str) -> str:
        return pattern_of(self._gap + mark)


def _key(name: str) -> str:
    return lexeme(f'"{name}"')
