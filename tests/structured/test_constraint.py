"""What a grammar allows depends on the text alone, and not on the draft tokens that it was asked about before."""

import functools
import random

import numpy as np
import pytest
from llguidance import LLMatcher, LLParserLimits

from forecheck import Engine
from forecheck.text.structured import compiler as compiling
from forecheck.text.structured.compiler import GrammarCompiler
from forecheck.text.structured.grammar import answer_grammar
from forecheck.text.structured.markup import LLAMA, AnswerFormat, Markup
from forecheck.text.structured.settings import check_structure
from support import internals
from support.models import END, SMALL
from support.structures import BRANCHING_SCHEMAS, BRANCHING_TOOLS, json_tokenizer, with_tags

TOKENIZER = with_tags("added", json_tokenizer)
SIZE = TOKENIZER.get_vocab_size()
# The tokens that advance a JSON text's structure, unlike the hundreds that only lengthen a string.
STRUCTURAL_TOKENS = [i for i in range(SIZE) if i >= 260 or TOKENIZER.decode([i]) in '"{}[],:1anp']
GRAMMARS = [({"json_schema": schema}, AnswerFormat()) for schema in BRANCHING_SCHEMAS]
GRAMMARS += [
    ({"tools": BRANCHING_TOOLS, "tool_choice": "required"}, AnswerFormat("open")),
    ({"tools": BRANCHING_TOOLS}, AnswerFormat("optional")),
    ({"tools": BRANCHING_TOOLS, "json_schema": BRANCHING_SCHEMAS[0]}, AnswerFormat("never", Markup(LLAMA))),
]


@pytest.fixture(scope="module")
def compiler():
    return GrammarCompiler(TOKENIZER, SIZE, range(4))


class FreshMatcher:
    """The reference: what a new matcher allows after one text."""

    def __init__(self, compiler, grammar, text, ends):
        self._matcher, self._ends = LLMatcher(compiler._tokenizer, grammar, log_level=0), ends
        assert self._matcher.consume_tokens(text)
        is_stopped, is_accepting = self._matcher.is_stopped(), self._matcher.is_accepting()
        self.forced = None if is_stopped else self._matcher.compute_ff_tokens()
        self.allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[:SIZE] > 0
        self.allowed[ends] = is_accepting
        self.is_complete = is_stopped or not self.allowed.any()

    def admits(self, token):
        return self.allowed[token] if token in self._ends else self._matcher.validate_tokens([token]) == 1


@pytest.mark.parametrize("ends", [[END], []], ids=["ends", "ends ignored"])
@pytest.mark.parametrize("number", range(len(GRAMMARS)))
def test_after_any_walk_over_a_tree_every_answer_is_a_fresh_matchers(compiler, number, ends):
    (options, answer_format), rng = GRAMMARS[number], random.Random(number)
    structure = check_structure(options)
    grammar, shared = answer_grammar(structure, answer_format), compiler.compile(structure, answer_format, ends)
    fresh = functools.cache(lambda *text: FreshMatcher(compiler, grammar, list(text), ends))
    unused_usual = LLMatcher(compiler._tokenizer, answer_grammar(structure, answer_format, is_loose=False), log_level=0)

    @functools.cache
    def forced(*text):
        """The tokens that the usual spelling forces, for as long as the text keeps to that spelling."""
        usual = unused_usual.deep_copy()
        is_usual = usual.consume_tokens(list(text)) and not usual.is_stopped()
        return usual.compute_ff_tokens() if is_usual else fresh(*text).forced

    for _ in range(2):
        constraint, answer = shared.copy(), []
        for _ in range(2):
            tree = [[]]
            for _ in range(25):
                path = rng.choice([tree[-1], rng.choice(tree), []])
                allowed = set(np.flatnonzero(fresh(*answer, *path).allowed).tolist()) - {END}
                if choices := sorted(allowed & set(STRUCTURAL_TOKENS) or allowed):
                    tree.append([*path, rng.choice(choices)])
            for path in rng.choices(tree, k=300):
                expected, token = fresh(*answer, *path), rng.choice([*STRUCTURAL_TOKENS, *ends])
                match rng.randrange(6):
                    case 0:
                        assert constraint.admits(path, token) == expected.admits(token), (answer, path)
                    case 1:
                        assert constraint.forced_tokens(path) == forced(*answer, *path), (answer, path)
                    case 2:
                        assert constraint.is_complete(path) == expected.is_complete, (answer, path)
                    case _:
                        constraint._masks.clear()
                        assert np.array_equal(constraint.token_mask(path), expected.allowed), (answer, path)
            for token in rng.choice(tree):
                answer.append(token)
                constraint.record(token)
        assert constraint.failure is None


def test_a_key_does_not_get_the_mask_of_a_list_item(real_engine):
    structure = check_structure({"json_schema": BRANCHING_SCHEMAS[1]})
    used, fresh = (internals.text_processor(real_engine).constraint(structure, AnswerFormat(), {2}) for _ in range(2))
    item, key = (used.token_mask(real_engine.encode(text)) for text in ('["a', '{"a'))
    assert item.sum() != key.sum()
    assert np.array_equal(key, fresh.token_mask(real_engine.encode('{"a')))


def test_guesses_that_use_up_the_lexers_limit_do_not_fail_the_answer(compiler, monkeypatch):
    """Each count of letters is a lexer state, and all the paths together need more than the limit."""
    monkeypatch.setattr(compiling, "_LIMITS", LLParserLimits(max_lexer_states=90))
    structure = check_structure(
        {"json_schema": {"type": "string", "pattern": "^(a[a-z]{40}|b[a-z0-9]{40}|c[a-y]{40})$"}}
    )
    constraint, restarts = compiler.compile(structure, AnswerFormat(), {END}), []
    constraint._restart = lambda real=constraint._restart: restarts.append(1) or real()
    for start in "abc":
        path = TOKENIZER.encode(f'"{start}' + "x" * 40).ids
        assert all(constraint.token_mask(path[:length])[token] for length, token in enumerate(path) if length)
    assert restarts and constraint.failure is None


def test_a_repeated_grammar_starts_anew_and_a_similar_one_is_not_taken_for_it(compiler):
    def first_characters(constraint):
        return {TOKENIZER.decode([token])[:1] for token in np.flatnonzero(constraint.token_mask(())).tolist()}

    def compiled(value):
        return compiler.compile(check_structure({"json_schema": {"const": value}}), AnswerFormat(), [END])

    used = compiled(1)
    used.record(int(np.flatnonzero(used.token_mask(()))[0]))
    assert used.token_mask(())[END]
    assert [first_characters(compiled(value)) for value in (1, True)] == [{"1"}, {"t"}]


def test_a_dead_end_among_the_guesses_does_not_keep_a_whole_answer_open(compiler):
    endless = {"type": "array", "prefixItems": [{"$ref": "#/$defs/x"}], "minItems": 1}
    schema = {
        "anyOf": [{"type": "integer", "minimum": 1, "maximum": 12}, endless],
        "$defs": {"x": {"$ref": "#/$defs/x"}},
    }
    constraint = compiler.compile(check_structure({"json_schema": schema}), AnswerFormat(), [])
    blanks = "\n\n" + " " * 64  # as many as may come before the dead end
    assert not constraint.token_mask(TOKENIZER.encode("[" + blanks).ids).any() and constraint.failure
    assert constraint.is_complete(TOKENIZER.encode("12e+000").ids)


def test_a_real_pair_with_a_poor_draft():
    engine = Engine(SMALL, "HuggingFaceTB/SmolLM2-135M")
    prompt = [{"role": "user", "content": "Give a short JSON record of a person."}]
    for seed in (5, 11, 43):  # Which of them leads a guess astray depends on the kernel path.
        options = {"json_schema": BRANCHING_SCHEMAS[0], "seed": seed, "temperature": 1.0, "max_tokens": 18}
        assert len({engine.generate(prompt, speculation=way, **options).text for way in ("off", 5, "auto")}) == 1
