"""The settings of published models, from public repositories and logs. What a log cut short is completed."""

import json
from pathlib import Path

import numpy as np
import pytest

from forecheck.checkpoints.gguf import byte_level
from forecheck.checkpoints.gguf.metadata import Metadata
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.models.architectures import find_gguf_architecture, parse_config

PUBLISHED = list(map(json.loads, Path(__file__).with_name("published.jsonl").read_text().splitlines()))
CONFIGS = {each["name"]: each for each in PUBLISHED if "config" in each}
FILES = {each["name"]: each for each in PUBLISHED if "gguf" in each}


class SettingsWithoutValues(GgufSettings):
    def tensor_values(self, name, count):
        return [1.0] * count


def from_file(name):
    """Parses a published file's metadata. Few of its tensors are recorded, so settings inferred from them are off."""
    entry = FILES[name]
    values = {key: np.array(value) if isinstance(value, list) else value for key, value in entry["gguf"].items()}
    architecture = find_gguf_architecture(metadata := Metadata(Path(name), values))
    tensors = dict.fromkeys([*map(str, range(99)), "rope_freqs.weight", *entry.get("tensors", [])])
    keys = SettingsWithoutValues(architecture.restate_gguf(metadata), values["general.architecture"], tensors)
    config = {"vocab_size": entry.get("tokens", 1), "tie_word_embeddings": "output.weight" not in tensors}
    config |= architecture.from_gguf(keys)
    keys.refuse_unread()
    return parse_config(config, name)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_gives_the_text_models_known_size(name):
    parameters = parse_config(CONFIGS[name]["config"], name).parameters
    assert parameters / 1e9 == pytest.approx(CONFIGS[name]["billions"], rel=0.015)


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_and_gives_any_known_size(name):
    architecture = from_file(name)
    assert architecture.layers
    stored = FILES[name]["gguf"]
    if "rope_factors_long.weight" not in FILES[name].get("tensors", []):  # LongRoPE keeps to its original context.
        assert architecture.context == stored[f"{stored['general.architecture']}.context_length"]
    if stored.get("tokenizer.ggml.model") == "gpt2" and "tokenizer.ggml.pre" in stored:
        metadata = Metadata(Path(name), stored | {"tokenizer.ggml.merges": []})
        byte_level.build(find_gguf_architecture(metadata).restate_gguf(metadata), {})
    if "billions" in FILES[name]:
        assert architecture.parameters / 1e9 == pytest.approx(FILES[name]["billions"], rel=0.015)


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
        ("qwen3-next-80b-a3b", "qwen3-next-80b-a3b"),
        ("qwen3.8-flash-next", "qwen3.8-flash-next"),
        ("granite-4-h-350m-ollama", "granite-4-h-350m"),
        ("nemotron-3-nano-30b-a3b", "nemotron-3-nano-30b-a3b"),
        ("glm-4.7-flash", "glm-4.7-flash"),
        ("glm-4.7-flash-ollama", "glm-4.7-flash"),
        ("qwen3.5-0.8b-ollama", "qwen3.5-0.8b-base"),
        ("qwen3.5-35b-a3b-ollama", "qwen3.5-35b-a3b-finetune"),
        ("gemma-4-e4b-ollama", "gemma-4-e4b-it"),
    ],
)
def test_a_file_and_its_config_describe_one_model(file, config):
    first, second = from_file(file), parse_config(CONFIGS[config]["config"], config)
    assert first.parameters - first.vocabulary_parameters == second.parameters - second.vocabulary_parameters
    assert first.layer_groups == second.layer_groups
    # Only the first four layers are compared: Gemma's full layers take their RoPE divisors from a tensor.
    for ours, theirs in zip(first.layers[:4], second.layers, strict=False):
        assert getattr(ours.mixer, "rope", None) == getattr(theirs.mixer, "rope", None)


def test_an_older_file_of_deepseek_r1_gets_the_published_groups():
    experts = from_file("deepseek-r1-671b-ollama").layers[-1].feed_forward
    assert (experts.groups, experts.top_groups) == (8, 4)
