"""The zeros of an unfinished download are refused, and those that a model may rightly have are not."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from converted.record import HERE as CONVERTED
from converted.record_heads import HERE as HEADS
from forecheck import Engine, ModelError, pull
from forecheck.models.checkpoint import open_checkpoint
from support.gguf_files import write_gguf
from support.heads import Pair
from support.models import ARCHITECTURES, write_tiny

UNFINISHED = "is incomplete, as an unfinished download"


def erase(path, start, stop=None):
    data = bytearray(path.read_bytes())
    data[start:stop] = bytes(len(data[start:stop]))
    path.write_bytes(data)


def erase_last_tenth(path):
    erase(path, path.stat().st_size * 9 // 10)


def edit_weights(folder, pattern, edit):
    tensors = load_file(folder / "model.safetensors")
    chosen = [tensor for name, tensor in tensors.items() if any(part in name for part in pattern.split())]
    assert chosen
    for tensor in chosen:
        edit(tensor)
    save_file(tensors, folder / "edited", {"format": "pt"})
    (folder / "edited").replace(folder / "model.safetensors")


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_last_tenth_of_any_architecture(tiny_of, tmp_path, architecture):
    folder = shutil.copytree(tiny_of(architecture), tmp_path / "model")
    erase_last_tenth(folder / "model.safetensors")
    with pytest.raises(ModelError, match=f"model.safetensors {UNFINISHED}.*its last [0-9,]+ bytes are zeros"):
        Engine(folder, None)


@pytest.mark.parametrize("file", sorted(CONVERTED.glob("*.gguf")), ids=lambda path: path.name)
def test_the_last_tenth_of_a_gguf_file(tmp_path, file):
    erase_last_tenth(path := shutil.copy(file, tmp_path / file.name))
    with pytest.raises(ModelError, match=UNFINISHED):
        Engine(path, None)


@pytest.mark.parametrize("suffix", ["safetensors", "gguf"])
def test_the_last_tenth_of_each_shard(tmp_path, suffix):
    write_gguf(write_tiny(tmp_path, shard_size="100KB"), tmp_path / "tiny.gguf", "q8_0", tensors_per_shard=8)
    shards = sorted(tmp_path.glob(f"*.{suffix}"))
    assert len(shards) > 2
    for shard in shards:
        whole = shard.read_bytes()
        erase_last_tenth(shard)
        with pytest.raises(ModelError, match=f"{shard.name} {UNFINISHED}"):
            pull(shards[0] if suffix == "gguf" else tmp_path, None)
        shard.write_bytes(whole)


def test_a_draft_and_a_head(tiny, copy, tmp_path):
    pair, gguf_head = Pair(tmp_path, "dspark"), shutil.copy(HEADS / "dspark.gguf", tmp_path / "head.gguf")
    for model, draft in [(tiny, copy), (pair.model, pair.draft), (HEADS / "dspark.target.gguf", gguf_head)]:
        erase_last_tenth(draft if draft.is_file() else draft / "model.safetensors")
        with pytest.raises(ModelError, match=UNFINISHED):
            Engine(model, draft)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_text_file(copy, file):
    (copy / "chat_template.jinja").write_text("{{ messages }}" * 10)
    erase_last_tenth(copy / file)
    with pytest.raises(ModelError, match=f"{file} {UNFINISHED}"):
        Engine(copy, None)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("page", [3, 22, 41, 60, 79, 98])
def test_a_hole_of_one_page(copy, backend, page):
    erase(copy / "model.safetensors", 4096 * page, 4096 * (page + 1))
    with pytest.raises(ModelError, match=f"{UNFINISHED}.*bytes from offset"):
        Engine(copy, None, backend=backend)


@pytest.mark.parametrize("length", [100, 4 * 72], ids=["half", "whole"])
def test_only_the_last_norm(copy, length):
    erase(copy / "model.safetensors", -length)
    with pytest.raises(ModelError, match=f"{UNFINISHED}.*model.norm.weight"):
        Engine(copy, None)


@pytest.mark.parametrize("name", ["lm_head", "embed_tokens", "1.self_attn.q_proj"])
def test_a_whole_matrix_that_no_model_can_lack(copy, name):
    edit_weights(copy, name, torch.Tensor.zero_)
    with pytest.raises(ModelError, match=f"{UNFINISHED}.*{name}"):
        Engine(copy, None)


def test_more_rows_than_any_vocabulary_is_padded_with(copy):
    table = torch.cat([torch.ones(1000, 8), torch.zeros(5000, 8)])
    save_file({"lm_head.weight": table}, copy / "model.safetensors")
    with pytest.raises(ModelError, match=UNFINISHED):
        open_checkpoint(str(copy)).tensors()


def pad_rows_and_columns(matrix):
    matrix[-20:], matrix[:, -20:] = 0, 0


def prune(matrix):
    matrix[matrix.abs() < matrix.abs().quantile(0.8)] = 0
    matrix[10:40] = 0


@pytest.mark.parametrize(
    ("architecture", "pattern", "edit"),
    [
        ("qwen2", "bias", torch.Tensor.zero_),
        ("gpt2", "bias", torch.Tensor.zero_),
        ("gemma3_text", "norm", torch.Tensor.zero_),
        ("qwen3_5_text", "layernorm model.norm", torch.Tensor.zero_),
        ("llama", "embed_tokens lm_head", lambda table: table[-100:].zero_()),
        ("gpt2", "wte", lambda table: table[-100:].zero_()),
        ("llama", "o_proj down_proj", torch.Tensor.zero_),
        ("llama", "mlp v_proj", pad_rows_and_columns),
        ("llama", "mlp v_proj", prune),
        ("qwen3_moe", "experts.1. experts.5.", torch.Tensor.zero_),
        ("gpt_oss", "experts", lambda stack: stack[-2:].zero_()),
    ],
)
def test_a_models_own_zeros_are_no_damage(tiny_of, tmp_path, architecture, pattern, edit):
    folder = shutil.copytree(tiny_of(architecture), tmp_path / "model")
    edit_weights(folder, pattern, edit)
    models = [folder]
    if architecture in ("llama", "qwen2", "gpt2", "gemma3_text"):
        for types in ("f16", "q8_0"):
            write_gguf(folder, tmp_path / f"{types}.gguf", types)
            models.append(tmp_path / f"{types}.gguf")
    for model in models:
        assert len(Engine(model, None).generate("hello", max_tokens=2, ignore_eos=True).token_ids) == 2
