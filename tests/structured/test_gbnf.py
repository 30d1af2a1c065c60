"""A grammar in GBNF allows just the texts that it describes."""

import itertools
import re

import pytest

from forecheck import Result
from forecheck.text.structured.compiler import GrammarCompiler
from forecheck.text.structured.markup import AnswerFormat
from forecheck.text.structured.settings import check_structure
from support.models import END, VOCAB_SIZE, byte_tokenizer
from support.structures import QUESTION


def is_balanced(text):
    while text != (text := text.replace("(a)", "a").replace("aa", "a")):
        pass
    return text == "a"


@pytest.mark.parametrize(
    ("grammar", "letters", "reference"),
    [
        # A lexer that takes all it can would never see the last character of these two.
        ('root ::= word "a"\nword ::= [ab]+', "ab", re.compile("[ab]+a").fullmatch),
        ('root ::= ws "\\n" | "a" root\nws ::= [ \\n]* # blanks', "a \n", re.compile("a*[ \n]*\n").fullmatch),
        ('root ::= start+\nstart ::= "a"+ | "(" root ")"', "a()", is_balanced),
        ('root ::= "\\u00e9" [\\x41\\]\\-/&]{1,2} .?', "éA]-&\n", re.compile(r"(?s)é[A\]\-&]{1,2}.?").fullmatch),
        (
            'root ::= (\n  "a" |\n) [^a"]{2,} a-B? a_b{0}\na-B ::= "\\""\na_b ::= "a"',
            'ab"',
            re.compile('a?b{2,}"?').fullmatch,
        ),
    ],
)
def test_every_short_text(grammar, letters, reference):
    tokenizer = byte_tokenizer()
    compiler = GrammarCompiler(tokenizer, VOCAB_SIZE, range(4))
    constraint = compiler.compile(check_structure({"grammar": grammar}), AnswerFormat(), {END})
    texts = ["".join(text) for length in range(1, 5) for text in itertools.product(letters, repeat=length)]

    def allows(text):
        path = [*tokenizer.encode(text).ids, END]
        return all(constraint.admits(path[:index], token) for index, token in enumerate(path))

    assert list(filter(allows, texts)) == list(filter(reference, texts)) != []


def test_it_applies_after_the_thought_and_its_forced_text_is_drafted(scripted_stream):
    chunks = scripted_stream("<think>Hm.</think>no", QUESTION, grammar='root ::= "yes" | "no, not at all"')
    result = Result.from_chunks(chunks)
    assert (result.reasoning, result.text, result.finish_reason) == ("Hm.", "no, not at all", "stop")
    assert result.stats.accepted_by["grammar"]
