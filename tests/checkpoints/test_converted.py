"""Files that llama.cpp's converter made of tiny random models, against the logprobs that llama.cpp gave for them."""

import json

import pytest

from converted.record import CASES, HERE, TEXT, logprob_errors, our_logprobs
from forecheck import Engine
from support.scripts import fix_costs, outcome


@pytest.mark.parametrize("name", CASES)
def test_tokens_and_logprobs_are_those_of_llama_cpp(name):
    path, recorded = HERE / f"{name}.gguf", json.loads((HERE / f"{name}.json").read_text())
    assert Engine(path, None).encode(TEXT)[: len(recorded["tokens"])] == recorded["tokens"]
    assert logprob_errors(our_logprobs(path, recorded["tokens"]), recorded["logprobs"]).max() < 0.03


def test_a_longer_context_takes_the_long_factors_of_longrope():
    recorded = json.loads((HERE / "phi4.json").read_text())
    found = our_logprobs(HERE / "phi4.gguf", recorded["tokens"], context=513)
    assert logprob_errors(found, recorded["long logprobs"]).max() < 0.03
    assert logprob_errors(found, recorded["logprobs"]).max() > 0.3


@pytest.mark.parametrize(("target", "draft"), list(zip(CASES, [*list(CASES)[1:], "granitemoe"], strict=True)))
def test_each_drafts_for_another(target, draft):
    engine = fix_costs(Engine(HERE / f"{target}.gguf", HERE / f"{draft}.gguf"))
    options = {"seed": 0, "temperature": 2, "max_tokens": 60, "ignore_eos": True, "logprobs": 2}
    result = engine.generate(TEXT, speculation=3, **options)
    assert outcome(result) == outcome(engine.generate(TEXT, speculation="off", **options))
    assert result.stats.drafted
