"""A model that cannot be used gets an error that names the cause."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from forecheck import Engine, ModelError, machine
from support import internals
from support.models import SMALL, edited_copy, write_tiny

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n"


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def test_a_missing_folder(tmp_path):
    with pytest.raises(ModelError, match="no folder"):
        Engine(tmp_path / "absent")


def test_a_file_in_place_of_a_folder(tiny):
    with pytest.raises(ModelError, match="Name the folder"):
        Engine(tiny / "model.safetensors")


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (None, "has no"),
        (lambda data: b"", "truncated or corrupt"),
        (lambda data: data[: len(data) // 2], "truncated or corrupt"),
        (lambda data: data[:-3], "truncated or corrupt"),
        (lambda data: b"[" * 100_000, "truncated or corrupt"),
        (lambda data: LFS_POINTER, "git lfs pull"),
    ],
)
def test_a_damaged_file(copy, file, damage, cause):
    path = copy / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(ModelError, match=cause) as raised:
        Engine(copy)
    assert file in str(raised.value)


@pytest.mark.parametrize(
    "file",
    ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"],
)
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\r\n  "é": 1,\r\n}\r\n', "line 2, column 9, has a trailing comma"),
        ('{"a": [1, 2, ], "b": 3}', "line 1, column 12, has a trailing comma"),
        ('{"a": 1},\n', "line 1, column 9, has a trailing comma"),
        ('{\n"a": 1\n"b": 2\n}', "line 3, column 1, is not JSON: Expecting ',' delimiter"),
        ('{"a": True}', "line 1, column 7, is not JSON"),
    ],
    ids=range(5),
)
def test_a_slip_of_the_hand_is_not_called_damage(copy, file, text, cause):
    (copy / file).write_bytes(text.encode())
    with pytest.raises(ModelError, match=f"{file}, {cause}") as raised:
        Engine(copy)
    assert "corrupt" not in str(raised.value)


def test_a_config_cut_anywhere_is_called_truncated(copy):
    text = json.dumps({"a": [True, None, -1.5e-7, {}], "b": {"template": "{{ x, }} é\n"}, "c": 1}, indent=1)
    for length in range(len(text)):
        (copy / "config.json").write_text(text[:length])
        with pytest.raises(ModelError, match="truncated"):
            Engine(copy)


def test_pickled_weights_are_never_loaded(copy):
    torch.save(load_file(copy / "model.safetensors"), copy / "pytorch_model.bin")
    (copy / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="convert them to safetensors"):
        Engine(copy)


def test_a_missing_shard(tmp_path):
    shard = sorted(write_tiny(tmp_path, shard_size="100KB").glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(ModelError, match=shard.name):
        Engine(tmp_path)


@pytest.mark.parametrize("shard", ["../model.safetensors", "weights.bin", "*.safetensors", 5])
def test_an_index_names_only_safetensors_in_its_folder(copy, shard):
    (copy / "model.safetensors").rename(copy.parent / "model.safetensors")
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"lm_head.weight": shard}}))
    with pytest.raises(ModelError, match="no safetensors file in this folder"):
        Engine(copy)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope type 'dynamic'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "low_freq_factor"),
        ({"rope_scaling": 4}, "rope_scaling"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size"),
        ({"hidden_size": -72}, "hidden_size"),
        ({"hidden_size": "72"}, "hidden_size"),
        ({"hidden_size": 96}, "shape"),
        ({"head_dim": 13}, "head_dim"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"num_hidden_layers": 1}, "has a tensor model.layers.1"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 4_000_000, "intermediate_size": 4_000_000}, "GB of memory"),
    ],
    ids=str,
)
def test_an_unusable_config(tiny, tmp_path, changes, cause):
    with pytest.raises(ModelError, match=cause):
        Engine(edited_copy(tiny, tmp_path, **changes), backend="native")


def test_a_bad_sampling_default(tiny, tmp_path):
    with pytest.raises(ModelError, match=r"generation_config\.json.*top_p"):
        Engine(edited_copy(tiny, tmp_path, "generation_config.json", top_p=7))


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.1.mlp.up_proj.weight"])
@pytest.mark.parametrize(
    ("spoil", "cause"), [(lambda tensor: tensor / 0, "NaN"), (lambda tensor: tensor.to(torch.int8), "as i8")]
)
def test_a_bad_tensor(copy, name, spoil, cause):
    tensors = load_file(copy / "model.safetensors")
    save_file(tensors | {name: spoil(tensors[name])}, copy / "model.safetensors")
    with pytest.raises(ModelError, match=f"{name}.*{cause}"):
        Engine(copy)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_as_windows_editors_save_them(copy, engine, encoding):
    for path in copy.glob("*.json"):
        path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    options = {"seed": 0, "max_tokens": 10}
    assert Engine(copy, None).generate("hello", **options).text == engine.generate("hello", **options).text


def test_a_draft_with_two_ids_swapped_is_translated(tiny, copy):
    content = json.loads((copy / "tokenizer.json").read_text("utf-8"))
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (copy / "tokenizer.json").write_text(json.dumps(content))
    assert internals.models(Engine(tiny, copy)).draft.translator.to_target(vocabulary["a"]) == vocabulary["b"]


def test_a_draft_may_rename_a_reserved_token(tiny, copy):
    path = copy / "tokenizer.json"
    path.write_bytes(path.read_bytes().replace(b"<|other_end|>", b"<|reserved|>"))
    assert internals.models(Engine(tiny, copy)).draft.translator is None


def test_a_model_that_cannot_fit(monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 500_000_000)
    assert Engine(SMALL, None, weights="f32").info.streaming.streamed_bytes > 250e6
    with pytest.raises(ModelError, match=r"needs 0\.772 GB .* 0\.5 GB is available.*bf16 weights"):
        Engine(SMALL, None, weights="f32", backend="torch")
    shortened = Engine(SMALL, None).info
    assert shortened.context < 8192
    assert not shortened.streaming
    monkeypatch.setattr(machine, "available_memory", lambda: 350_000_000)
    with pytest.raises(ModelError, match="a context of at most"):
        Engine(SMALL, None, context=8192)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems ignore the limit")
def test_a_cache_that_runs_out_of_memory_leaves_the_engine_usable(tmp_path):
    folder = write_tiny(tmp_path, num_hidden_layers=40, head_dim=256, max_position_embeddings=8192)
    program = """
import resource, sys, psutil, forecheck
engine = forecheck.Engine(sys.argv[1], None)
before = engine.generate([5] * 200, max_tokens=5, seed=0).token_ids
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 30_000_000, -1))
try:
    engine.generate([6] * 8000)
except forecheck.ModelError as error:
    print(error, engine.generate([5] * 200, max_tokens=5, seed=0).token_ids == before)
"""
    output = subprocess.run([sys.executable, "-c", program, folder], capture_output=True, text=True, check=True).stdout
    assert "ran out of memory" in output
    assert output.endswith("True\n")
