"""A model's stored sampling settings mean what they do in its own engine, or are refused by name."""

import numpy as np
import pytest

import forecheck
from forecheck import Engine, ModelError
from forecheck.models.checkpoint import open_checkpoint
from support.gguf_files import write_gguf
from support.models import END, edited_copy

LLAMA_CPP = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
LLAMA_CPP |= {"repetition_window": 64, "temperature_last": True}
LONG = {"seed": 1, "max_tokens": 100, "ignore_eos": True}


@pytest.fixture
def gguf_with(tiny, tmp_path):
    def write(**keys):
        metadata = {f"general.sampling.{key}": value for key, value in keys.items()}
        return write_gguf(tiny, tmp_path / "model.gguf", metadata=metadata)

    return write


@pytest.fixture
def folder_with(tiny, tmp_path):
    return lambda **keys: edited_copy(tiny, tmp_path / "folder", "generation_config.json", **keys)


def test_a_gguf_file_without_keys_samples_as_llama_cpp_does(gguf_with, tiny, sibling):
    engine, folder = Engine(gguf_with(), sibling), Engine(tiny, None, weights="f32")
    expected = folder.generate("hello", **LLAMA_CPP, **LONG).token_ids
    for speculation in ("off", 3):
        result = engine.generate("hello", speculation=speculation, logprobs=1, **LONG)
        assert result.token_ids == expected
    assert result.stats.accepted
    # Min-p applies before the temperature. After it, nothing under 0.05 ** 0.8 of the best would be left.
    shares = [np.exp(each.logprob - each.top[0][1]) for each in result.logprobs]
    assert 0.05 <= min(shares) < 0.05**0.8
    unfiltered = engine.generate("hello", temperature=1, top_k=0, top_p=1, min_p=0, **LONG)
    assert unfiltered.token_ids == folder.generate("hello", **LONG).token_ids != expected


@pytest.mark.parametrize(
    ("keys", "changes"),
    [
        ({"temp": 0.6}, {"temperature": 0.6}),
        ({"top_k": 20, "top_p": 0.8, "min_p": 0.0}, {"top_k": 20, "top_p": 0.8, "min_p": 0}),
        ({"top_k": -1, "temp": -1.0}, {"top_k": 0, "temperature": 0}),
        ({"top_p": 0.0}, {"top_p": 1, "top_k": 1}),
        ({"penalty_repeat": 1.1}, {"repetition_penalty": 1.1}),
        ({"penalty_last_n": 256}, {"repetition_window": 256}),
        ({"penalty_repeat": 1.1, "penalty_last_n": -1}, {"repetition_penalty": 1.1, "repetition_window": 0}),
        ({"penalty_repeat": 1.1, "penalty_last_n": 0}, {}),
        ({"mirostat": 0, "mirostat_tau": 4.0, "mirostat_eta": 0.2, "xtc_probability": 0.0, "xtc_threshold": 0.1}, {}),
        ({"xtc_probability": 0.5, "xtc_threshold": 0.6}, {}),
        ({"sequence": "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature"}, {}),
        ({"sequence": "Top-K;nucleus;minp;temp;penalties;unknown", "xtc_probability": 0.5}, {}),
        ({"sequence": "temperature;top_k;top_p;min_p"}, {"temperature_last": False}),
        ({"sequence": "top_k;top_p;temperature;min_p", "min_p": 0.0}, {"min_p": 0}),
        ({"sequence": "min_p;top_k;temperature"}, {"top_p": 1}),
        ({"sequence": "min_p;temperature"}, {"top_k": 0, "top_p": 1}),
        ({"sequence": "top_k;top_p;min_p", "penalty_repeat": 1.1}, {"temperature": 1, "repetition_penalty": 1}),
    ],
    ids=str,
)
def test_each_gguf_key_sets_only_itself(gguf_with, keys, changes):
    assert forecheck.pull(gguf_with(**keys), None).model_info.sampling_defaults == LLAMA_CPP | changes


@pytest.mark.parametrize(
    "keys",
    [
        {"mirostat": 2},
        {"xtc_probability": 0.5},
        {"sequence": "min_p;top_p;top_k;temperature"},
        {"sequence": "top_p;temperature;min_p"},
        {"sequence": "top_k;penalties;temperature", "penalty_repeat": 1.1},
        {"sequence": "top_k;infill"},
    ],
    ids=str,
)
def test_a_gguf_sampler_that_we_lack_is_refused_by_name(gguf_with, keys):
    with pytest.raises(ModelError, match=f"sets {next(iter(keys))} to"):
        Engine(gguf_with(**keys), None)


@pytest.mark.parametrize(
    "keys",
    [
        {"typical_p": 0.9, "do_sample": True},
        {"eta_cutoff": 0.001},
        {"no_repeat_ngram_size": 3, "do_sample": False},
        {"bad_words_ids": [[7], [8, 9]]},
        {"bad_words_ids": "hello"},
        {"min_new_tokens": 5},
        {"min_length": 30},
        {"num_beams": 4},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"begin_suppress_tokens": [7]},
        {"sequence_bias": [[[7], -1.0]]},
    ],
    ids=str,
)
def test_a_key_of_generation_config_that_we_lack_is_refused_by_name(folder_with, keys):
    for load in (Engine, forecheck.pull):
        with pytest.raises(ModelError, match=f"sets {next(iter(keys))} to"):
            load(folder_with(**keys), None)


@pytest.mark.parametrize(
    ("keys", "defaults"),
    [
        ({"typical_p": 1.0, "num_beams": 1, "min_length": 0, "no_repeat_ngram_size": 0, "bad_words_ids": None}, {}),
        ({"max_length": 20, "length_penalty": 2.0, "forced_eos_token_id": 2, "cache_implementation": "hybrid"}, {}),
        ({"do_sample": False, "temperature": 0.6, "typical_p": 0.5}, {"temperature": 0}),
        ({"do_sample": True, "penalty_alpha": 0.6, "top_k": -1}, {"top_k": 0}),
        ({"bad_words_ids": [[7], [END]], "suppress_tokens": [9]}, {"suppress_tokens": [9, 7]}),
    ],
    ids=str,
)
def test_keys_of_generation_config_that_are_no_cause_for_refusal(folder_with, keys, defaults):
    assert forecheck.pull(folder_with(**keys), None).model_info.sampling_defaults == defaults


def test_stored_bad_words_and_stop_strings_apply(folder_with, engine):
    plain = engine.generate("hello", **LONG)
    banned, stop = plain.token_ids[0], next(each for each in plain.text if each.isalnum())
    assert banned not in Engine(folder_with(bad_words_ids=[[banned]]), None).generate("hello", **LONG).token_ids
    stopped = Engine(folder_with(stop_strings=[stop]), None).generate("hello", **LONG)
    assert stopped.text == plain.text.partition(stop)[0]


def test_the_refusal_says_how_to_run_the_model(folder_with, tiny, engine, monkeypatch):
    folder = folder_with(num_beams=4, typical_p=0.5)
    assert Engine(tiny, folder).info.draft == str(folder)  # A draft's settings are never used.
    monkeypatch.setenv("FORECHECK_SKIP_SAMPLERS", "num_beams")
    with pytest.raises(ModelError, match=r"sets typical_p to 0\.5, .* FORECHECK_SKIP_SAMPLERS=num_beams,typical_p "):
        Engine(folder, None)
    monkeypatch.setenv("FORECHECK_SKIP_SAMPLERS", "num_beams,typical_p")
    assert Engine(folder, None).generate("hello", **LONG).token_ids == engine.generate("hello", **LONG).token_ids


def test_a_gguf_file_ends_at_the_infill_tokens_that_llama_cpp_ends_at(tiny, tmp_path):
    ids = {"pre": 10, "suf": 11, "mid": 12, "pad": 13, "rep": 14, "sep": 15}
    metadata = {f"tokenizer.ggml.fim_{name}_token_id": token for name, token in ids.items()}
    file = write_gguf(tiny, tmp_path / "model.gguf", metadata=metadata)
    assert open_checkpoint(str(file)).end_tokens & set(ids.values()) == {13, 14, 15}
