"""`draft="auto"`."""

import dataclasses
from types import SimpleNamespace

import pytest

from forecheck import Engine, ModelError, machine
from forecheck.drafting import siblings
from forecheck.models.architecture import Sibling
from forecheck.models.architectures.llama import Llama
from forecheck.models.checkpoint import open_checkpoint
from support.models import MEDIUM, SMALL, edited_copy


def test_smollm2_is_known_by_its_tokenizer():
    medium = open_checkpoint(MEDIUM)
    large = dataclasses.replace(medium, raw_config={**medium.raw_config, "num_hidden_layers": 170})
    assert siblings.pick_sibling(large, large.architecture) == SMALL
    assert (
        siblings.pick_sibling(dataclasses.replace(large, chat_template=None), large.architecture)
        == "HuggingFaceTB/SmolLM2-135M"
    )
    with pytest.raises(ModelError, match="no member small enough"):
        siblings.pick_sibling(medium, medium.architecture)


@pytest.mark.parametrize(
    ("architecture", "vocabulary", "parameters", "draft"),
    [
        ("llama", {"<|eot_id|>": 128009}, 8.0e9, "meta-llama/Llama-3.2-1B-Instruct"),
        ("qwen2", {"<|im_end|>": 151645}, 7.6e9, "Qwen/Qwen2.5-0.5B-Instruct"),
        ("qwen3", {"<|im_end|>": 151645}, 4.0e9, "Qwen/Qwen3-0.6B"),
        ("gemma3_text", {"<end_of_turn>": 106}, 3.9e9, "google/gemma-3-270m-it"),
        ("gpt2", {"<|endoftext|>": 50256}, 774e6, "distilbert/distilgpt2"),
    ],
)
def test_other_families(architecture, vocabulary, parameters, draft):
    config = SimpleNamespace(model_type=architecture, parameters=parameters)
    target = SimpleNamespace(tokenizer=SimpleNamespace(token_to_id=vocabulary.get), chat_template="x")
    assert siblings.pick_sibling(target, config) == draft


@pytest.fixture
def family(monkeypatch):
    def name_draft(folder):
        monkeypatch.setattr(Llama, "siblings", [Sibling(("<|turn|>", 1), str(folder), "", 1)])

    return name_draft


def test_a_known_family_gets_its_draft(tiny, sibling, family):
    family(sibling)
    info = Engine(tiny).info
    assert (info.draft, info.draft_note) == (str(sibling), None)


def test_an_unknown_family_says_so_and_uses_lookup(tiny, caplog):
    engine = Engine(tiny)
    assert engine.info.draft is None
    assert "No draft is known" in engine.info.draft_note
    assert engine.info.draft_note in caplog.text
    assert engine.generate(list(range(268)), speculation=3, max_tokens=9, ignore_eos=True).stats.drafted > 0


def test_a_draft_that_is_refused_or_missing_gives_its_reason(tiny, sibling, family, tmp_path):
    family(tmp_path / "absent")
    assert "no folder" in Engine(tiny).info.draft_note
    family(edited_copy(sibling, tmp_path, num_hidden_layers=5))
    assert "lacks the tensor" in Engine(tiny).info.draft_note


def test_a_draft_that_does_not_fit_is_left_out(tiny, sibling, family, tmp_path, monkeypatch):
    family(edited_copy(sibling, tmp_path, num_hidden_layers=100_000))
    monkeypatch.setattr(machine, "available_memory", lambda: 10**9)
    info = Engine(tiny).info
    assert (info.draft, info.context) == (None, 512)
    assert "GB of memory" in info.draft_note
