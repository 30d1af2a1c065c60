"""The settings of published models, from public repositories and logs. Lists that a log cut short are completed."""

import json
from pathlib import Path

import numpy as np
import pytest

from forecheck import ModelError
from forecheck.checkpoints.gguf.metadata import Metadata
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.models.architectures import ARCHITECTURES, parse_config

PUBLISHED = list(map(json.loads, Path(__file__).with_name("published.jsonl").read_text().splitlines()))
CONFIGS = {each["name"]: each for each in PUBLISHED if "config" in each}
FILES = {each["name"]: each["gguf"] for each in PUBLISHED if "gguf" in each}


def from_file(name):
    """Parses a published file's metadata. Its tensors are not recorded, so settings inferred from them are off."""
    values = {key: np.array(value) if isinstance(value, list) else value for key, value in FILES[name].items()}
    architecture = next(each for each in ARCHITECTURES if each.gguf.architecture == values["general.architecture"])
    keys = GgufSettings(
        Metadata(Path(name), values),
        architecture.gguf.architecture,
        dict.fromkeys([*map(str, range(99)), "rope_freqs.weight"]),
    )
    config = architecture.from_gguf(keys)
    keys.refuse_unread()
    return parse_config(config | {"vocab_size": 1}, name)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_gives_the_text_models_known_size(name):
    parameters = parse_config(CONFIGS[name]["config"], name).parameters
    assert parameters / 1e9 == pytest.approx(CONFIGS[name]["billions"], rel=0.015)


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_unless_ollama_converted_it(name):
    if name.endswith("ollama"):
        with pytest.raises(ModelError, match="not supported"):
            from_file(name)
    else:
        assert from_file(name).layers


@pytest.mark.parametrize(
    ("file", "config"),
    [
        ("qwen3.5-0.8b", "qwen3.5-0.8b-base"),
        ("qwen3.5-9b", "qwen3.5-9b"),
        ("qwen3.6-27b-mtp", "qwen3.6-27b"),
        ("qwen3.5-35b-a3b", "qwen3.5-35b-a3b-finetune"),
        ("qwen3-30b-a3b", "qwen3-30b-a3b"),
        ("gemma-4-26b-a4b", "gemma-4-26b-a4b-it"),
        ("gpt-oss-20b", "gpt-oss-20b"),
        ("lfm2-1.2b", "lfm2.5-1.2b-finetune"),
    ],
)
def test_a_file_and_its_config_describe_one_model(file, config):
    first, second = from_file(file), parse_config(CONFIGS[config]["config"], config)
    assert first.parameters - first.vocabulary_parameters == second.parameters - second.vocabulary_parameters
    assert first.layer_groups == second.layer_groups
    # Only the first four layers are compared: Gemma's full layers take their RoPE divisors from a tensor.
    for ours, theirs in zip(first.layers[:4], second.layers, strict=False):
        assert getattr(ours.mixer, "rope", None) == getattr(theirs.mixer, "rope", None)
