"""Checks texts against the grammar of a schema, byte by byte and with no model."""

import functools

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from forecheck import OptionError
from forecheck.text.structured.markup import Notation
from forecheck.text.structured.rules import RuleSet
from forecheck.text.structured.settings import check_structure
from forecheck.text.structured.validation import check_answer
from forecheck.text.structured.value_rules import ValueRules, answer_value

LOOSE = Notation(is_loose=True)


class _Bytes:
    tokens = (*(bytes([byte]) for byte in range(256)), b"\xff<end>")
    bos_token_id, eos_token_id = None, 256

    def __call__(self, text):
        return list(text)


@functools.cache
def _tokenizer():
    return LLTokenizer(TokenizerWrapper(_Bytes()))


class Grammar:
    def __init__(self, rules, start, structure, is_exact=True):
        rules.define("start", start)
        self._matcher, self._structure = LLMatcher(_tokenizer(), rules.text(), log_level=0), structure
        assert not self._matcher.is_error(), self._matcher.get_error()
        self.is_exact = is_exact

    def _after(self, text):
        matcher, tokens = self._matcher.deep_copy(), list(text.encode())
        return matcher if matcher.try_consume_tokens(tokens) == len(tokens) else None

    def allows_start(self, text):
        return self._after(text) is not None

    def admits(self, text):
        return (matcher := self._after(text)) is not None and matcher.is_accepting()

    def passes(self, text):
        """Whether an answer with this text can end as a success."""
        try:
            return self.admits(text) and check_answer(self._structure, text) is None
        except OptionError:
            return False


def answer_grammar_of(schema, is_strict=True, is_loose=True):
    rules, structure = RuleSet(), check_structure({"json_schema": schema, "strict_schema": is_strict})
    return Grammar(rules, answer_value(rules, structure.json_schema, is_strict, None, is_loose), structure)


def tool_grammar_of(schema, notation=LOOSE):
    """The grammar for one argument of a tool that is not strict."""
    rules, structure = RuleSet(), check_structure({"json_schema": schema})
    values = ValueRules(rules, notation, structure.json_schema, is_strict=False)
    start = values.value(structure.json_schema)
    values.finish()
    return Grammar(rules, start, structure, is_exact=not values.unenforced)
