"""Under a schema the answer is valid, and speculation changes nothing."""

import json
import subprocess
import sys

import jsonschema
import numpy as np
import pytest

from forecheck import Engine, OptionError, Result
from forecheck.text.structured.compiler import GrammarCompiler
from forecheck.text.structured.markup import AnswerFormat
from forecheck.text.structured.settings import check_structure
from support.gguf_files import write_gguf
from support.models import END, VOCAB_SIZE, byte_tokenizer
from support.scripts import Replay, ToyModel, fix_costs, ids_of, outcome, wrong_at
from support.sentencepiece import sentencepiece_tokenizer
from support.statistics import fit
from support.structures import QUESTION, SCHEMA, TOOLS, terse

PROMPT = ids_of('{"name": "hello", "points": [1, 2]} {"name": "')
SAMPLED = {"json_schema": SCHEMA, "temperature": 1.5, "logprobs": 2, "repetition_penalty": 1.1}


def assert_valid(result, schema=SCHEMA):
    assert result.finish_reason == "stop"
    jsonschema.validate(json.loads(result.text), schema)


@pytest.mark.parametrize("seed", range(2))
def test_every_drafter_gives_constrained_plain_decoding(engine, seed):
    plain = engine.generate(PROMPT, speculation="off", seed=seed, **SAMPLED)
    assert_valid(plain)
    assert plain.stats.drafted == 0
    # After the last brace comes more text, and the errors are mostly illegal tokens.
    replays = [Replay([*PROMPT, *plain.token_ids, *ids_of(" hello}")], wrong_at(offset)) for offset in (0, 2, 5, 99)]
    drafters = [{}, {"prediction": plain.text + "}}"}, *({"drafter": replay} for replay in replays)]
    for speculation in ("auto", 1, 7):
        for drafter in drafters:
            result = engine.generate(PROMPT, speculation=speculation, seed=seed, **SAMPLED, **drafter)
            assert outcome(result) == outcome(plain)
            assert result.stats.accepted


def test_requests_that_share_passes_equal_their_solo_runs(engine):
    prompts = [PROMPT[:length] for length in (1, 5, 9, 20)]
    together = engine.generate_batch(prompts, seed=1, **SAMPLED)
    alone = [engine.generate(prompt, speculation="off", seed=1, **SAMPLED) for prompt in prompts]
    assert list(map(outcome, together)) == list(map(outcome, alone))


@pytest.mark.parametrize("rule", [{"accept": "rejection"}, {"accept": "threshold", "threshold": 1e-9}])
@pytest.mark.parametrize("speculation", ["auto", 5])
def test_the_other_rules_stay_valid(engine, rule, speculation):
    fix_costs(engine)  # Under these rules the answer depends on the tree, which must not depend on the clock.
    for seed in range(4):
        assert_valid(engine.generate(PROMPT, speculation=speculation, seed=seed, logit_bias=terse(), **SAMPLED, **rule))


@pytest.mark.parametrize("speculation", ["auto", 4])
def test_rejection_samples_the_constrained_distribution(toy, speculation):
    a, b, z = ids_of("abz")
    target, draft = ToyModel(lambda _: {a: 0.1, b: 0.3, z: 0.6}), ToyModel(lambda _: {a: 0.45, b: 0.05, z: 0.5})
    engine = fix_costs(toy(target, draft))
    options = {"json_schema": {"type": "string", "pattern": "^[ab]-[ab]{2}$"}, "accept": "rejection"}
    results = [engine.generate([0], speculation=speculation, seed=seed, **options) for seed in range(160)]
    odds = {"a": 0.25, "b": 0.75}
    joint = {f'"{x}-{y}{w}"': odds[x] * odds[y] * odds[w] for x in odds for y in odds for w in odds}
    assert fit([result.text for result in results], joint) > 1e-3
    assert any("model" in result.stats.accepted_by for result in results)


def test_forced_tokens_are_free_and_illegal_guesses_get_no_row(toy):
    schema = {"enum": ["hello world: true, or more", "hello world: false, or more"]}
    (t,), (z,) = ids_of("t"), ids_of("z")
    engine, text = fix_costs(toy(ToyModel(lambda _: {z: 0.9, t: 0.1}))), '"hello world: true, or more"'
    for speculation in ("auto", 64):
        chunks = list(engine.stream([0], json_schema=schema, speculation=speculation, drafter=Replay([z] * 99)))
        result = Result.from_chunks(chunks)
        assert (result.text, result.token_ids) == (text, ids_of(text))
        assert [chunk.text for chunk in chunks if chunk.origin != "grammar"] == ['"', "t"]
        assert (result.stats.target_passes, result.stats.drafted) == (2, result.stats.accepted)

        # Below a right guess, the next forced run shares its pass.
        drafter = Replay([0, *ids_of('"hello world: t'), z])
        assert (
            engine.generate([0], json_schema=schema, speculation=speculation, drafter=drafter).stats.target_passes == 1
        )


@pytest.mark.parametrize("speculation", ["auto", 6])
def test_the_draft_model_is_held_to_the_grammar_and_reads_forced_tokens(tiny, speculation):
    engine = fix_costs(Engine(tiny, tiny))
    # This schema has only one spelling, so no token drafted from the usual one can be wrong.
    options = SAMPLED | {"json_schema": {"type": "string", "pattern": "^([a-z]{4} hello world: ){8}$"}}
    stats = engine.generate(PROMPT, speculation=speculation, seed=3, **options).stats
    assert stats.accepted_by.keys() >= {"grammar", "model"}
    assert stats.accepted == stats.drafted if speculation == 6 else stats.target_passes < stats.generated_tokens / 6


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize("as_gguf", [False, True])
def test_each_kind_of_tokenizer_with_a_padded_vocabulary(folder_with, tmp_path, make, as_gguf):
    folder = folder_with("{{ messages[0].content }}<|end|>", "special", make)
    engine = Engine(write_gguf(folder, tmp_path / "model.gguf") if as_gguf else folder, None)
    schema = SCHEMA | {"properties": SCHEMA["properties"] | {"name": {"const": "hello <|end|> <think> e\u0301  o"}}}
    for seed in range(3):
        options = {"json_schema": schema, "seed": seed, "logit_bias": {299: 50, engine.encode("<think>")[-1]: -50}}
        result = engine.generate("hello", **options)
        assert_valid(result, schema)
        assert b"".join(map(engine.token_bytes, result.token_ids)).decode() == result.text
        assert outcome(result) == outcome(engine.generate("hello", speculation="off", **options))
    assert (engine.token_bytes(END), engine.token_bytes(299)) == (b"<|end|>", b"")


def test_a_draft_with_a_smaller_vocabulary(padded_engine):
    options = {"tools": TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": False, "seed": 1}
    plain, drafted = (padded_engine.generate("hello", speculation=way, **options) for way in ("off", 4))
    assert plain.tool_calls and (outcome(plain), plain.tool_calls) == (outcome(drafted), drafted.tool_calls)


def test_a_model_that_loves_whitespace_may_indent_but_not_loop(toy):
    space, line, bracket = ids_of(" ") + ids_of("\n") + ids_of("]")
    engine = toy(ToyModel(lambda _: {line: 0.6, space: 0.3, bracket: 0.1}))
    assert engine.generate([0], json_schema={"type": "array"}, temperature=0).text == "[\n\n\n\n" + " " * 64 + "]"


def test_endings(engine):
    options = {"json_schema": SCHEMA, "seed": 0}
    whole = engine.generate(PROMPT, **options)
    count = len(whole.token_ids)
    assert outcome(engine.generate(PROMPT, ignore_eos=True, max_tokens=count, **options)) == outcome(whole)
    for limit in (1, 4, count - 1):
        cut = engine.generate(PROMPT, max_tokens=limit, **options)
        assert (cut.token_ids, cut.finish_reason) == (whole.token_ids[:limit], "length")
    assert engine.generate(PROMPT, stop='"points', **options).text == whole.text.partition('"points')[0]


def test_an_end_token_comes_only_where_the_value_may_end(engine):
    options = {"json_schema": {"type": "integer", "minimum": 10, "maximum": 999}, "logit_bias": {END: 99}, "seed": 0}
    assert len(engine.generate(PROMPT, **options).text) == 2
    longest = engine.generate(PROMPT, ignore_eos=True, **options)
    assert_valid(longest, options["json_schema"])
    assert len(longest.text) > 2


def test_a_bias_steers_within_the_grammar_and_cannot_ban_all_of_it(engine):
    t, f, z = ids_of("tfz")
    assert engine.generate(PROMPT, json_schema={"type": "boolean"}, logit_bias={z: 1e9, t: -np.inf}).text == "false"
    with pytest.raises(OptionError, match=r"logit_bias bans every token .* after 0 tokens"):
        engine.generate(PROMPT, json_schema={"type": "boolean"}, logit_bias={f: -np.inf, t: -np.inf})


ENDLESS = {"anyOf": [{"const": "ab"}, {"type": "array", "prefixItems": [{"$ref": "#/$defs/x"}], "minItems": 1}]}
ENDLESS = {"type": "array", "items": ENDLESS, "minItems": 1, "maxItems": 1, "$defs": {"x": {"$ref": "#/$defs/x"}}}


def test_a_grammar_that_fails_midway_fails_only_its_request(engine):
    # The dead end comes after two brackets, two line breaks and an indentation of 64.
    bracket, quote, line, space = (ids_of(character)[0] for character in '["\n ')
    plain = engine.generate(PROMPT, max_tokens=30, seed=0)
    other = engine.stream(PROMPT, max_tokens=30, seed=0)
    first = next(other)
    with pytest.raises(OptionError, match=r"grammar of json_schema or tools failed after 68 tokens.*no token can"):
        engine.generate(PROMPT, json_schema=ENDLESS, logit_bias={bracket: 99, line: 66, space: 33})
    assert outcome(Result.from_chunks([first, *other])) == outcome(plain)

    # A failure that only a guess leads to harms nothing.
    drafter = Replay([*PROMPT, bracket, bracket, bracket])
    result = engine.generate(PROMPT, json_schema=ENDLESS, logit_bias={quote: 99}, drafter=drafter, speculation=4)
    assert (json.loads(result.text), result.stats.drafted_by["drafter"]) == (["ab"], [1])


def test_a_long_forced_text_is_tokenised_only_as_far_as_a_pass_can_use():
    text = "é hello" * 2800
    structure = check_structure({"json_schema": {"const": text}})
    constraint = GrammarCompiler(byte_tokenizer(), VOCAB_SIZE, range(4)).compile(structure, AnswerFormat(), {END})
    runs = []
    while not constraint.is_complete([]):
        runs.append(constraint.forced_tokens([]))
        assert 0 < len(runs[-1]) < 4096 and constraint.token_mask([])[runs[-1][0]]
        for token in runs[-1]:
            constraint.record(token)
    assert json.loads(byte_tokenizer().decode([token for run in runs for token in run])) == text


def test_llguidance_is_imported_only_for_a_grammar(tiny):
    program = (
        f"import sys, forecheck.cli.main; engine = forecheck.Engine({str(tiny)!r}, None)\n"
        f"engine.generate({QUESTION}, max_tokens=3); print('llguidance' in sys.modules)\n"
        "engine.generate('a', json_schema={}, max_tokens=3); print('llguidance' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["False", "True"]
