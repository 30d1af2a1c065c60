"""Which draft model `draft="auto"` chooses, and what it says when there is none."""

import itertools
import threading
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file, save_file

from forecheck import Engine, ModelError, machine
from forecheck.checkpoints.source import Source
from forecheck.drafting import known_drafts
from forecheck.models.architecture import KnownDraft
from forecheck.models.architectures.llama import Llama
from forecheck.models.weights import Weights
from support import internals
from support.models import SMALL, edited_copy
from support.scripts import fix_costs

QWEN, LLAMA = {"<|im_end|>": 151645}, {"<|eot_id|>": 128009}


def drafts_for(architecture, vocabulary, parameters, template="x"):
    target = SimpleNamespace(tokenizer=SimpleNamespace(token_to_id=vocabulary.get), is_chat_model=bool(template))
    return known_drafts.known_drafts(target, SimpleNamespace(model_type=architecture, active_parameters=parameters))


@pytest.mark.parametrize(
    ("architecture", "vocabulary", "parameters", "siblings"),
    [
        ("llama", LLAMA, 8.0e9, ["meta-llama/Llama-3.2-1B-Instruct"]),
        ("llama", LLAMA, 3.2e9, []),
        ("llama", {}, 1.7e9, []),
        ("smollm3", LLAMA, 3.1e9, []),
        ("qwen2", QWEN, 7.6e9, ["Qwen/Qwen2.5-0.5B-Instruct"]),
        ("qwen3", QWEN, 4.0e9, ["Qwen/Qwen3-0.6B"]),
        ("qwen3", QWEN, 1.7e9, []),
        ("gemma3_text", {"<end_of_turn>": 106}, 3.9e9, ["google/gemma-3-270m-it"]),
        ("gpt2", {"<|endoftext|>": 50256}, 774e6, ["distilbert/distilgpt2"]),
        ("only on PyTorch", {}, 7e9, []),
    ],
)
def test_a_sibling_that_pays_comes_before_the_general_draft(architecture, vocabulary, parameters, siblings):
    assert drafts_for(architecture, vocabulary, parameters) == [*siblings, SMALL]


def test_a_base_model_gets_a_base_draft():
    assert drafts_for("llama", LLAMA, 8e9, None) == ["meta-llama/Llama-3.2-1B", "HuggingFaceTB/SmolLM2-135M"]


def test_a_small_model_gets_none():
    with pytest.raises(ModelError, match="so small"):
        drafts_for("llama", {}, 360e6)


@pytest.fixture
def set_family_draft(monkeypatch):
    def name_draft(folder):
        monkeypatch.setattr(Llama, "siblings", {("<|turn|>", 1): KnownDraft(str(folder), "", 1)})

    return name_draft


def test_a_known_family_gets_its_draft(tiny, sibling, set_family_draft):
    set_family_draft(sibling)
    info = Engine(tiny).info
    assert (info.draft, info.draft_note) == (str(sibling), None)


def test_a_model_too_small_for_a_draft_uses_lookup_without_a_warning(tiny, caplog):
    engine = Engine(tiny)
    assert engine.info.draft is None
    assert "so small" in engine.info.draft_note
    assert not caplog.text
    assert engine.generate(list(range(268)), speculation=3, max_tokens=9, ignore_eos=True).stats.drafted > 0


def test_a_draft_that_is_refused_or_missing_gives_its_reason(tiny, sibling, set_family_draft, tmp_path, caplog):
    set_family_draft(tmp_path / "absent")
    assert "no folder" in (note := Engine(tiny).info.draft_note)
    assert caplog.messages == [f"Drafting by lookup alone. {note}"]
    set_family_draft(edited_copy(sibling, tmp_path, num_hidden_layers=5))
    assert "lacks the tensor" in Engine(tiny).info.draft_note


def test_a_draft_that_does_not_fit_is_left_out(tiny, sibling, set_family_draft, tmp_path, monkeypatch):
    set_family_draft(edited_copy(sibling, tmp_path, num_hidden_layers=100_000))
    monkeypatch.setattr(machine, "available_memory", lambda: 10**9)
    info = Engine(tiny).info
    assert (info.draft, info.context) == (None, 512)
    assert "GB of memory" in info.draft_note


def test_the_general_draft_stands_in_for_a_sibling_that_cannot_be_had(
    tiny, foreign, set_family_draft, tmp_path, monkeypatch, caplog
):
    set_family_draft(tmp_path / "absent")
    monkeypatch.setattr(known_drafts, "GENERAL", KnownDraft(str(foreign), "", 1))
    info = Engine(tiny).info
    assert (info.draft, info.draft_note) == (str(foreign), None)
    assert f"Drafting with {foreign}" in caplog.text
    assert "no folder" in caplog.text


def test_only_a_first_download_says_its_size(tiny, set_family_draft, monkeypatch, caplog):
    set_family_draft(SMALL)
    folder = internals.models(Engine(SMALL, None)).checkpoint.path
    assert Engine(tiny).info.draft == SMALL
    assert "Downloading" not in caplog.text

    monkeypatch.setattr(Source, "needs_download", lambda source: True)
    Engine(tiny)
    megabytes = round((folder / "model.safetensors").stat().st_size / 1e6, -1)
    assert f"Downloading the draft {SMALL}, about {megabytes:.0f} MB" in caplog.text


def test_a_draft_that_the_caches_budget_has_no_room_for_is_left_out(tiny, sibling, set_family_draft):
    set_family_draft(sibling)
    info = Engine(tiny, context=400, cache_gb=0.00025).info
    assert info.draft is None
    assert "cache_gb is too small" in info.draft_note


def test_a_draft_takes_no_room_beyond_its_own_context(tiny, sibling, tmp_path):
    target = edited_copy(tiny, tmp_path / "target", max_position_embeddings=100_000)
    alone, beside = (Engine(target, draft, cache_gb=0.01).info.context for draft in (None, sibling))
    assert alone - 1000 < beside < alone < 100_000


@pytest.fixture
def slow_draft(sibling, set_family_draft, monkeypatch):
    """Makes the sibling the chosen draft, and holds back its weights until the returned event is set."""
    may_load, fill = threading.Event(), Weights.fill_quietly
    monkeypatch.setattr(Weights, "fill_quietly", lambda weights: may_load.wait(60) and fill(weights))
    set_family_draft(sibling)
    yield may_load
    may_load.set()


def test_the_target_answers_while_its_draft_loads(tiny, slow_draft, cold):
    engine, options = fix_costs(Engine(tiny)), {"temperature": 0, "max_tokens": 40, "ignore_eos": True}
    stream = engine.stream("hello", **options)
    early = list(itertools.islice(stream, 10))
    assert "model" not in {chunk.origin for chunk in early}
    loading = internals.draft(engine).loading
    assert not loading.is_done.is_set()
    slow_draft.set()
    loading.is_done.wait()
    assert not loading.has_failed
    late = list(stream)
    assert "model" in {chunk.origin for chunk in late}
    assert [chunk.token_id for chunk in early + late] == cold("hello", **options).token_ids


def test_a_fixed_chain_waits_for_its_draft(tiny, sibling, slow_draft):
    options = {"temperature": 0, "max_tokens": 20, "ignore_eos": True, "speculation": 3}
    engine = Engine(tiny)
    threading.Timer(0.2, slow_draft.set).start()
    found, expected = (
        engine.generate("hello", **options).stats,
        Engine(tiny, sibling).generate("hello", **options).stats,
    )
    assert (found.drafted, found.accepted) == (expected.drafted, expected.accepted)


def test_a_draft_that_turns_out_damaged_is_dropped(tiny, sibling, set_family_draft, tmp_path, caplog, cold):
    weights = load_file(sibling / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][3, 3] = float("nan")
    save_file(weights, edited_copy(sibling, tmp_path) / "model.safetensors")
    set_family_draft(tmp_path)
    engine, options = Engine(tiny), {"temperature": 0, "max_tokens": 20, "speculation": 3}
    for _ in range(2):
        assert engine.generate("hello", **options).token_ids == cold("hello", **options).token_ids
    assert "Drafting by lookup alone" in caplog.text
    assert "up_proj.weight holds NaN" in caplog.text
    assert internals.draft(engine).loading.has_failed
