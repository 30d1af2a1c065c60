"""Tiny models in the conditions of real ones: wide heads, texts of several cache pages, and many threads."""

from unittest import mock

import numpy as np
import pytest

from forecheck import Engine
from support import internals
from support.models import VOCAB_SIZE, write_tiny
from support.operations import PATHS
from support.scripts import fix_costs, outcome

# Two chunks of prefill, and an answer that crosses from the fourth page to the fifth.
PROMPT = np.random.default_rng(0).integers(VOCAB_SIZE, size=245).tolist()
SEEDED = {"temperature": 0.9, "seed": 7, "max_tokens": 24, "ignore_eos": True, "logprobs": 5}
WINDOWED = {"sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2}


def heads(queries, keys, size):
    return {"num_attention_heads": queries, "num_key_value_heads": keys, "head_dim": size, "hidden_size": 96}


SHAPES = {
    "llama": heads(8, 2, 128),
    # A group of seven is more than the attention kernel takes at once.
    "qwen2": heads(7, 1, 128),
    "mistral": heads(2, 2, 128) | {"sliding_window": 150},
    "qwen3": heads(2, 1, 256),
    "gemma3_text": heads(4, 2, 256) | WINDOWED | {"query_pre_attn_scalar": 256},
}


@pytest.fixture(scope="module", params=SHAPES)
def pair(request, tmp_path_factory):
    """A target and its draft."""
    return [
        write_tiny(tmp_path_factory.mktemp("wide"), request.param, disturbance=disturbance, **SHAPES[request.param])
        for disturbance in (0.0, 0.15)
    ]


@pytest.fixture(params=PATHS, autouse=True)
def path(request, monkeypatch):
    monkeypatch.setenv("FORECHECK_ISA", request.param)


def test_every_position_matches_transformers(pair):
    import torch
    from transformers import AutoModelForCausalLM

    result = Engine(pair[0], None, weights="f32", threads=8).generate(PROMPT, prompt_logprobs=5, **SEEDED)
    reference = AutoModelForCausalLM.from_pretrained(pair[0], dtype=torch.float32)
    with torch.no_grad():
        expected = reference(torch.tensor([PROMPT + result.token_ids[:-1]])).logits[0].log_softmax(-1)
    for entry, row in zip(result.prompt_logprobs + result.logprobs, expected.numpy(), strict=True):
        tokens, logprobs = zip((entry.token_id, entry.logprob), *entry.top, strict=True)
        np.testing.assert_allclose(logprobs, row[list(tokens)], rtol=0, atol=0.02)


def is_tree(rows):
    return len({row.parent for row in rows}) < len(rows)


def test_chains_trees_and_threads_change_no_bit(pair):
    plain = Engine(pair[0], None, threads=1).generate(PROMPT, speculation="off", **SEEDED)
    for threads in (1, 5, 8):
        engine = fix_costs(Engine(*pair, threads=threads))
        assert engine.info.threads == threads
        assert outcome(engine.generate(PROMPT, speculation="off", **SEEDED)) == outcome(plain)
        backend = internals.target(engine).backend
        for speculation in (7, "auto"):
            with mock.patch.object(backend, "run", wraps=backend.run) as run:
                result = engine.generate(PROMPT, speculation=speculation, **SEEDED)
            assert outcome(result) == outcome(plain)
            assert 0 < result.stats.accepted < result.stats.drafted
            assert any(is_tree(*call.args) for call in run.call_args_list) == (speculation == "auto")


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "smollm3", "gemma3_text"])
def test_a_dense_layer_has_at_most_eight_barriers(tmp_path, architecture):
    def steps(layers):
        shape = heads(4, 2, 64) | {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": layers}
        return internals.native_program(Engine(write_tiny(tmp_path, architecture, **shape), None)).steps()

    assert steps(7) - steps(6) <= 8
