"""The whole model against transformers in float32."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from forecheck import Engine
from support.models import SMALL, VOCAB_SIZE, edited_copy, write_tiny
from support.operations import PATHS

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
PROMPTS = [
    "The history of the bicycle begins",
    "def binary_search(items, wanted):\n",
    [{"role": "user", "content": "Explain in a few sentences why ice floats on water."}],
]


def logprob_errors(engine, reference, prompt, top=5, **options):
    """How far the logprobs of each written token and its best rivals are from the reference's."""
    result = engine.generate(prompt, logprobs=top, ignore_eos=True, **options)
    tokens = engine.encode(prompt)
    with torch.no_grad():
        expected = reference(torch.tensor([tokens + result.token_ids])).logits[0, len(tokens) - 1 :].log_softmax(-1)
    return np.abs(
        [
            logprob - expected[position, token].item()
            for position, entry in enumerate(result.logprobs)
            for token, logprob in [(entry.token_id, entry.logprob), *entry.top]
        ]
    )


def load_reference(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@pytest.mark.parametrize(("weights", "limit"), [("f32", 0.005), ("bf16", 0.005), ("f16", 0.005), ("q8_0", 0.06)])
def test_real_model(weights, limit):
    engine, reference = Engine(SMALL, None, weights=weights), load_reference(SMALL)
    errors = [logprob_errors(engine, reference, prompt, top=0, max_tokens=64, seed=0) for prompt in PROMPTS]
    assert np.concatenate(errors).mean() < limit


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tie_word_embeddings": True},
        {"num_key_value_heads": 6, "head_dim": 32},
        {"num_key_value_heads": 1, "rms_norm_eps": 0.01},
        {"rope_parameters": LLAMA3_ROPE},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}},
        {"dtype": torch.bfloat16, "shard_size": "20KB"},
        {"dtype": torch.float16},
    ],
    ids=str,
)
def test_tiny_variants(tmp_path, monkeypatch, path, settings):
    monkeypatch.setenv("FORECHECK_ISA", path)
    engine = Engine(write_tiny(tmp_path, **settings), None, weights="f32")
    assert engine.info.kernel_path == path
    prompt = np.random.default_rng(0).integers(VOCAB_SIZE, size=150).tolist()
    assert logprob_errors(engine, load_reference(tmp_path), prompt, max_tokens=20, seed=0).max() < 0.02


def test_rope_settings_as_transformers_4_wrote_them(tmp_path):
    new = write_tiny(tmp_path / "new", rope_parameters=LLAMA3_ROPE)
    old = shutil.copytree(new, tmp_path / "old")
    config = json.loads((old / "config.json").read_text())
    rope = config.pop("rope_parameters")
    (old / "config.json").write_text(json.dumps(config | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}))
    first, second = (Engine(folder, None).generate("hello", seed=0, max_tokens=40, logprobs=1) for folder in (new, old))
    assert first.logprobs == second.logprobs


def test_four_bit_weights_stay_close():
    """No reference has these roundings, so the bound is loose. The kernel tests pin the format."""
    errors = logprob_errors(
        Engine(SMALL, None, weights="q4_0"), load_reference(SMALL), PROMPTS[2], 0, max_tokens=64, seed=0
    )
    assert errors.mean() < 0.6


def test_a_stored_head_overrules_a_config_that_ties_it(tiny, tmp_path):
    folder = edited_copy(tiny, tmp_path, tie_word_embeddings=True)
    assert (
        logprob_errors(Engine(folder, None, weights="f32"), load_reference(folder), [5, 6], max_tokens=9, seed=0).max()
        < 0.02
    )
