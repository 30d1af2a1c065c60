"""Finding heads, and refusing those that do not fit."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from forecheck import Engine, ModelError, OptionError
from forecheck.backends.native import NativeRuntime
from forecheck.cli.terminal import load_line
from forecheck.models.weights import Weights
from support.heads import Pair
from support.models import edited_copy, write_tiny


def test_auto_takes_the_head_inside_a_checkpoint(pair_of):
    folder = pair_of("mtp").model
    for draft in ("auto", folder):
        assert load_line(Engine(folder, draft).info).endswith(f"MTP head inside {folder} (q5_0)")
    assert Engine(folder, None).info.draft is None


def test_a_checkpoint_that_lacks_its_head_says_so(tiny_of, caplog):
    info = Engine(tiny_of("qwen3_5_text")).info
    assert info.draft is None
    assert "lacks the MTP head" in info.draft_note
    assert "lacks the MTP head" in caplog.text


def test_auto_takes_the_head_beside_it_that_fits_and_has_its_name(pair_of, tmp_path, caplog):
    shutil.copytree(pair_of("dspark").model, tmp_path / "owl-4B")
    shutil.copytree(pair_of("assistant").draft, tmp_path / "owl-4B-assistant")
    shutil.copytree(pair_of("dspark").draft, tmp_path / "cat-4B-DSpark")
    shutil.copytree(pair_of("dflash").draft, tmp_path / "owl-4B-DFlash")
    (tmp_path / "mtp-owl-4B.gguf").write_bytes(b"GGUF")
    (tmp_path / "mtp-gone.gguf").symlink_to("nowhere")
    info = Engine(tmp_path / "owl-4B").info
    assert (info.draft, info.draft_head) == (str(tmp_path / "owl-4B-DFlash"), "DFlash")
    assert not caplog.text
    assert Engine(tmp_path / "owl-4B", backend="torch").info.draft is None
    assert Engine((tmp_path / "owl-4B").rename(tmp_path / "fox-4B")).info.draft is None


def test_a_damaged_head_gives_way_to_the_next_source(pair_of, tmp_path):
    folder = edited_copy(pair_of("mtp").model, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"mtp.fc.weight": tensors["mtp.fc.weight"] * torch.nan}, folder / "model.safetensors")
    engine = Engine(folder)
    assert "fc.weight holds NaN" in engine.info.draft_note
    assert engine.generate([5, 6], max_tokens=2, ignore_eos=True).token_ids


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("dspark", {"hidden_size": 96}, "the hidden size to be 72, not 96"),
        ("dspark", {"vocab_size": 300}, "the vocabulary's size to be 268, not 300"),
        ("eagle3-qwen", {}, "the number of layers to be at least 5, not 2"),
        ("assistant", {}, "the architecture to be gemma4_text, not qwen3"),
        ("assistant", {"architecture": "gemma4_text", "sliding_window": 16}, "the sliding window to be 8, not 16"),
        ("assistant", {"architecture": "gemma4_text", "head_dim": 16}, r"the keys to be \(2, 8\), not \(2, 16\)"),
    ],
)
def test_a_head_for_another_model_is_refused_with_what_differs(pair_of, tmp_path, name, settings, message):
    with pytest.raises(ModelError, match=message):
        Engine(write_tiny(tmp_path, **{"architecture": "qwen3"} | settings), pair_of(name).draft)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("dspark", {"markov_head_type": "rnn"}, "markov_head_type"),
        ("dspark", {"num_target_layers": 36}, "the number of layers to be 36, not 2"),
        ("dspark", {"dflash_config": {"selector_rank": 256}}, "selector_rank"),
        ("dspark", {"target_layer_ids": "all"}, "target_layer_ids"),
        ("dspark", {"mask_token_id": 268}, "mask_token_id"),
        ("dspark", {"block_size": 10**6}, "block_size"),
        ("eagle3", {"draft_vocab_size": 100}, "lm_head.weight has the shape"),
        ("eagle3", {"norm_output": True}, "norm_output"),
        ("assistant-clusters", {"num_centroids": 5}, "num_centroids"),
    ],
)
def test_a_setting_is_implemented_or_refused_by_name(pair_of, tmp_path, name, changes, message):
    with pytest.raises(ModelError, match=message):
        Engine(pair_of(name).model, edited_copy(pair_of(name).draft, tmp_path, **changes))


@pytest.mark.parametrize("name", ["dspark", "dspark-reduced", "eagle3", "assistant-clusters"])
def test_any_value_in_a_config_loads_or_gets_a_clear_error(pair_of, tmp_path, name):
    pair = pair_of(name)
    config, folder = json.loads((pair.draft / "config.json").read_text()), edited_copy(pair.draft, tmp_path)
    for key in config:
        for value in (None, -1, "x", [{}]):
            (folder / "config.json").write_text(json.dumps(config | {key: value}))
            try:
                assert (
                    Engine(pair.model, folder)
                    .generate([5, 6], max_tokens=4, speculation=2, ignore_eos=True)
                    .stats.drafted
                )
            except ModelError as error:
                assert str(folder) in str(error)


def test_a_head_is_no_model_and_needs_the_native_backend(pair_of):
    pair = pair_of("dspark")
    with pytest.raises(ModelError, match="is a draft head, which cannot write by itself"):
        Engine(pair.draft)
    with pytest.raises(OptionError, match="native backend"):
        Engine(pair.model, pair.draft, backend="torch")


@pytest.mark.parametrize(("changed_row", "own"), [(None, []), (9, ["model.embed_tokens"])])
def test_copies_of_the_targets_tables_are_not_loaded(pair_of, tmp_path, monkeypatch, changed_row, own):
    pair, loaded, real = pair_of("dspark"), [], Weights.vocabulary_table
    tensors = load_file(edited_copy(pair.draft, tmp_path) / "model.safetensors")
    if changed_row:  # Row 9 is the mask token's.
        tensors["embed_tokens.weight"][changed_row] *= 2
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    monkeypatch.setattr(
        Weights, "vocabulary_table", lambda *given, **how: loaded.append(given[1]) or real(*given, **how)
    )
    Engine(pair.model, tmp_path)
    assert [name for name in loaded[2:] if "markov" not in name] == own


@pytest.mark.parametrize("name", ["dspark", "eagle3-qwen"])
def test_shuffled_output_rows_do_not_change_which_tokens_are_shortlisted(tmp_path, proposed, name):
    size = 20_000  # Large enough for a shortlist.
    pair, tokens = (
        Pair(tmp_path, name, vocab_size=size),
        torch.randperm(size, generator=torch.Generator().manual_seed(0)),
    )
    tensors = load_file(pair.draft / "model.safetensors")
    tensors["lm_head.weight"] = load_file(pair.model / "model.safetensors")["lm_head.weight"].flip(0)
    shuffled = {
        key: tensors[key][tokens] for key in tensors.keys() & {"lm_head.weight", "markov_head.markov_w2.weight"}
    }

    def draft_logits(folder, changes):
        save_file(tensors | changes, edited_copy(pair.draft, folder) / "model.safetensors")
        proposed.clear()
        Engine(pair.model, folder).generate([19_999, 5], temperature=0, speculation=2, max_tokens=4, ignore_eos=True)
        return np.array([logits for *_, logits in proposed])

    expected = draft_logits(tmp_path / "sorted", {})
    assert 0.5 < np.isfinite(expected).mean() < 0.9
    found = draft_logits(tmp_path / "shuffled", shuffled | {"d2t": tokens - torch.arange(size)})
    np.testing.assert_array_equal(found, expected)


def test_a_damaged_target_is_not_blamed_on_its_drafts(pair_of, tmp_path, monkeypatch):
    folder, loads, real = edited_copy(pair_of("mtp").model, tmp_path / "model"), [], NativeRuntime.load
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"] * torch.nan}, folder / "model.safetensors")
    monkeypatch.setattr(NativeRuntime, "load", lambda *given: loads.append(given) or real(*given))
    with pytest.raises(ModelError, match="holds NaN"):
        Engine(folder)
    assert len(loads) == 1


@pytest.mark.parametrize(("projector", "guesses"), [(None, 4), ("dspark", 5)])
def test_specforges_older_dspark_guesses_from_the_root(pair_of, tmp_path, projector, guesses):
    pair = pair_of("dspark")
    folder = edited_copy(pair.draft, tmp_path, architectures=["DFlashDraftModel"], projector_type=projector)
    stats = Engine(pair.model, folder).generate([5, 6], max_tokens=9, speculation=8, ignore_eos=True).stats
    assert len(stats.drafted_by["model"]) == guesses
