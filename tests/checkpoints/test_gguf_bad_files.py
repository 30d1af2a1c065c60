"""A GGUF file that cannot be used gets a quick error that names the cause, in bounded memory."""

import contextlib
import random
import re
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from forecheck import Engine, ModelError
from forecheck.models.checkpoint import open_checkpoint
from support.gguf_files import write_gguf
from support.models import VOCAB_SIZE, write_tiny

HUGE = 2**62
NORM, EMBEDDING = b"output_norm.weight", b"token_embd.weight"
YARN = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}


@pytest.fixture(scope="module")
def valid_file(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("valid"), hidden_size=32, num_attention_heads=2, intermediate_size=32)
    path = write_gguf(folder, folder / "model.gguf", "q8_0 f16")
    return path.read_bytes(), gguf.GGUFReader(path).data_offset


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def refusal(path):
    with pytest.raises(ModelError) as raised:
        Engine(path, None)
    assert raised.type is ModelError
    assert len(str(raised.value).replace(str(path.parent), "")) < 300
    return str(raised.value)


def overwrite(after, skip, layout, *values):
    """A function that damages the field that lies `skip` bytes past the first `after`."""

    def damage(data):
        spoiled = bytearray(data)
        struct.pack_into(layout, spoiled, data.index(after) + len(after) + skip, *values)
        return spoiled

    return damage


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "does not begin as a GGUF"),
        (lambda data: b"<!DOCTYPE html>", "does not begin as a GGUF"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data[:-1], "its tensors need"),
        (overwrite(b"GGUF", 0, "<I", 1), "version 1"),
        (overwrite(b"GGUF", 0, "<I", 4), "version 4"),
        (overwrite(b"GGUF", 0, ">I", 3), "big-endian"),
        (overwrite(b"GGUF", 4, "<Q", HUGE), "claims .* tensors"),
        (overwrite(b"GGUF", 12, "<Q", HUGE), "claims .* keys"),
        (overwrite(b"GGUF", 20, "<Q", 2**64 - 1), "runs past the end"),
        (overwrite(b"ggml.tokens", 8, "<Q", HUGE), "claims a list"),
        (overwrite(b"ggml.tokens", 16, "<Q", 2**64 - 1), "runs past the end"),
        (overwrite(b"ggml.tokens", 24, "B", 0xFF), "not UTF-8"),
        (overwrite(b"ggml.token_type", 8, "<Q", HUGE), "runs past the end"),
        (overwrite(b"ggml.token_type", 4, "<I", gguf.GGUFValueType.ARRAY), "token_type' is a nested list"),
        (overwrite(b"block_count", 0, "<I", 99), "block_count' .* unknown type"),
        (overwrite(NORM, 0, "<I", 2**31), "claims .* dimensions"),
        (overwrite(NORM, 4, "<Q", HUGE), "its tensors need"),
        (overwrite(NORM, 4, "<Q", 0), r"has the shape \(0,\)"),
        (overwrite(NORM, 12, "<I", 31), "unknown tensor type 31"),
        (overwrite(NORM, 12, "<I", gguf.GGMLQuantizationType.I32), "as I32, which is not supported"),
        (overwrite(NORM, 12, "<I", gguf.GGMLQuantizationType.Q8_0), "as Q8_0, which is not supported"),
        (overwrite(NORM, 12, "<I", gguf.GGMLQuantizationType.Q4_K), "Q4_K cannot hold"),
        (overwrite(NORM, 16, "<Q", HUGE), "its tensors need"),
        (overwrite(NORM, 16, "<Q", HUGE + 1), "misaligned"),
        (overwrite(NORM, 16, "<Q", 32), "overlaps"),
        (overwrite(EMBEDDING, 4, "<QQ", 2**32, 2**32), "overlaps"),
        (lambda data: data.replace(b"blk.1.attn_q.", b"blk.0.attn_q."), "'blk.0.attn_q.weight' twice"),
        (lambda data: data.replace(b"ggml.bos_token", b"ggml.eos_token"), "eos_token_id' twice"),
        (lambda data: data[:-4] + struct.pack("<f", np.nan), "NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage(valid_file, path, damage, cause):
    path.write_bytes(damage(valid_file[0]))
    assert re.search(cause, refusal(path))


def test_a_file_cut_anywhere(valid_file, path):
    data, header_bytes = valid_file
    for length in [*range(100), *range(100, header_bytes, 13), *range(header_bytes, len(data), 997)]:
        path.write_bytes(data[:length])
        with pytest.raises(ModelError, match="truncated"):
            open_checkpoint(str(path))


@pytest.mark.parametrize(
    "field",
    [struct.pack("<IQ", 8, 1 << 30), struct.pack("<IIQ", 9, 0, 1 << 30), struct.pack("<IIQ", 9, 8, 1 << 27)],
    ids=["string", "numbers", "strings"],
)
def test_a_length_that_a_large_file_could_hold(path, field):
    with path.open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + field)
        file.truncate(1 << 31)
    tracemalloc.start()
    try:
        assert re.search("runs past 64 MiB|claims a list", refusal(path))
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def test_random_damage_raises_nothing_else(valid_file, path, capfd):
    data, header_bytes = valid_file
    generator, survivors = random.Random(0), 0
    # The vocabulary is most of the header, so half of the damage goes to what precedes and follows it.
    around = [*range(data.index(b"ggml.tokens") + 40), *range(data.index(b"ggml.merges"), header_bytes)]
    for _ in range(800):
        spoiled, start = bytearray(data), generator.choice(generator.choice([around, range(header_bytes)]))
        patch = generator.choice([generator.randbytes(1), bytes([generator.randrange(13)]), b"\xff" * 4, bytes(4)])
        spoiled[start : start + len(patch)] = patch
        path.write_bytes(spoiled)
        with contextlib.suppress(ModelError):
            Engine(path, None, threads=1).generate([5, 6], max_tokens=1, seed=0)
            survivors += 1
    assert 0 < survivors < 400
    assert "panic" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.architecture": "mamba2"}, "architecture 'mamba2'"),
        ({"general.architecture": None}, "lacks general.architecture"),
        ({"general.architecture": "clip"}, "vision or audio encoder"),
        ({"general.type": "mmproj"}, "vision or audio encoder"),
        ({"general.type": "adapter"}, "LoRA adapter"),
        ({"general.alignment": 24}, "alignment must be a power of two"),
        ({"general.sampling.top_p": "high"}, "top_p must be a number"),
        ({"general.sampling.top_p": 7.0}, "top_p"),
        ({"llama.expert_count": 8}, "lacks llama.expert_used_count"),
        ({"llama.expert_shared_count": 1}, "llama.expert_shared_count to 1"),
        ({"llama.attention.max_alibi_bias": 8.0}, "max_alibi_bias to 8"),
        ({"llama.attention.clamp_kqv": 8.0}, "clamp_kqv to 8"),
        ({"llama.attention.causal": False}, "causal to False"),
        ({"llama.attention.head_count_kv": [2, 1]}, "head_count_kv to a list of 2"),
        ({"llama.attention.value_length": 8}, "value_length to 8"),
        ({"llama.rope.dimension_count": 6}, "dimension_count to 6"),
        ({"llama.rope.scaling.type": "longrope"}, "'longrope'"),
        ({"llama.rope.scaling.attn_factor": 1.2}, "attn_factor to 1.2"),
        ({"llama.pooling_type": 9}, "pooling_type"),
        ({"llama.novel": 0}, "llama.novel to 0"),
        ({"llama.novel": False}, "llama.novel to False"),
        ({"llama.attention.rope_pattern": [True, False]}, "rope_pattern to a list of 2"),
        ({"llama.attention.key_length_swa": 0}, "key_length_swa to 0"),
        ({"llama.attention.scale": 1.0}, "attention.scale to 1"),
        ({"llama.attention.sliding_window": 8, "llama.rope.freq_base_swa": 50.0}, "freq_base_swa to 50"),
        ({"llama.rope.scaling.attn_factor": 0.0}, "attn_factor to 0"),
        ({"llama.rope.section_order": [1]}, "section_order to a list of 1"),
        (YARN | {"llama.rope.scaling.yarn_ext_factor": 0.0}, "yarn_ext_factor to 0"),
        (YARN | {"llama.rope.scaling.yarn_log_multiplier": 1.0}, "yarn_log_multiplier to 1"),
        (YARN | {"llama.rope.scaling.yarn_truncate": "no"}, "yarn_truncate must be true or false"),
        ({"prism.hadamard.version": 3}, "prism.hadamard.version to 3"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "lowercase to True"),
        ({"tokenizer.ggml.normalizer.strip_accents": True}, "strip_accents to True"),
        ({"tokenizer.ggml.remove_extra_whitespaces": True}, "remove_extra_whitespaces to True"),
        ({"tokenizer.ggml.precompiled_charsmap": [0, 0]}, "precompiled_charsmap to a list of 2"),
        ({"tokenizer.ggml.suppress_tokens": [999]}, "A token id in suppress_tokens"),
        ({"tokenizer.ggml.metaspace.prepend_scheme": "first"}, "prepend_scheme to 'first'"),
        ({"llama.embedding_length": None}, "lacks llama.embedding_length"),
        ({"llama.embedding_length": "72"}, "embedding_length must be a whole number, not '72'"),
        ({"llama.embedding_length": 96}, "has the shape"),
        ({"llama.attention.head_count": 0}, "head_count must be from 1"),
        ({"llama.block_count": True}, "block_count must be a whole number"),
        ({"llama.block_count": 2**31}, "block_count must be from 1"),
        ({"llama.block_count": 1}, "has a tensor model.layers.1"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer of the kind 't5'"),
        ({"tokenizer.ggml.pre": "novel"}, "unknown pre-tokenizer 'novel'"),
        ({"tokenizer.ggml.pre": None}, "names no pre-tokenizer"),
        ({"tokenizer.ggml.tokens": [1, 2]}, "tokens must be a list of strings"),
        ({"tokenizer.ggml.tokens": ["a"] * VOCAB_SIZE}, "token 'a' twice"),
        ({"tokenizer.ggml.token_type": [1]}, f"token_type must be a list of {VOCAB_SIZE}"),
        ({"tokenizer.ggml.merges": ["q z"]}, "merges do not fit"),
        ({"tokenizer.ggml.merges": ["<|other_end|> hello"]}, "merge is longer"),
        ({"tokenizer.ggml.merges": ["Ġwor Ġwor"]}, "merges do not fit"),
        ({"tokenizer.ggml.model": "llama"}, "lacks tokenizer.ggml.scores"),
        (
            {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["a" * 10**5], "tokenizer.ggml.token_type": [1]},
            "long",
        ),
        ({"tokenizer.chat_template": 5}, "chat_template must be a string"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_metadata(tiny, path, metadata, cause):
    assert cause in refusal(write_gguf(tiny, path, metadata=metadata))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"blk.0.ffn_gate_inp.weight": np.ones((8, 72))}, "'blk.0.ffn_gate_inp.weight', which is not supported"),
        ({"blk.0.attn_q.zero_point": [2]}, "'blk.0.attn_q.zero_point', which is not supported"),
        ({"blk.0.attn_q_norm.weight": np.ones(12)}, "q_norm.weight that its config does not call for"),
        ({"blk.1.ffn_up.weight": None}, "lacks the tensor model.layers.1.mlp.up_proj"),
        ({"blk.1.attn_k.weight": np.ones((25, 72))}, "k_proj.weight has the shape (25, 72)"),
        ({"blk.0.ffn_up.bias": np.ones(100)}, "bias"),
        ({"blk.0.attn_qkv.weight": np.ones((120, 72))}, "blk.0.attn_q.weight both by itself and within attn_qkv"),
        ({"blk.0.attn_qkv.weight": np.ones((72, 72))}, "blk.0.attn_qkv.weight has the shape (72, 72)"),
        ({"rope_factors_long.weight": np.ones(6)}, "'rope_factors_long.weight', which is not supported"),
        ({"rope_freqs.weight": np.ones(5)}, "rope_freqs.weight has the shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_tensors(tiny, path, tensors, cause):
    assert cause in refusal(write_gguf(tiny, path, tensors=tensors))


def test_a_missing_file(path):
    assert "There is no file" in refusal(path)


def test_a_folder_of_gguf_files(tiny, tmp_path):
    for name in ("a-Q8_0.gguf", "mmproj-a.gguf"):
        write_gguf(tiny, tmp_path / name)
    first = write_gguf(tiny, tmp_path / "a-Q4_K_M.gguf", tensors_per_shard=12)
    assert refusal(tmp_path).endswith(f"Name one, such as {first} (there is also a-Q8_0.gguf).")


def test_shards_that_are_missing_swapped_or_renamed(tiny, path):
    write_gguf(tiny, path, tensors_per_shard=8)
    first, second, third = sorted(path.parent.iterdir())
    first.rename(path)
    assert f"shard {first.name} is missing" in refusal(second)
    assert "one of 3 shards" in refusal(path)
    path.rename(first)
    third.unlink()
    assert f"shard {third.name} is missing" in refusal(first)
    third.write_bytes(second.read_bytes())
    assert f"{third} is not shard 3" in refusal(first)


@pytest.mark.parametrize(
    ("changes", "cause"), [({"tensors_per_shard": 9}, "not 21"), ({"tensors": {"x": [1]}}, "not shard 3")]
)
def test_a_shard_of_another_split(tiny, tmp_path, changes, cause):
    first = write_gguf(tiny, tmp_path / "ours.gguf", tensors_per_shard=8)
    write_gguf(tiny, tmp_path / "theirs.gguf", **{"tensors_per_shard": 8} | changes)
    (tmp_path / "theirs-00003-of-00003.gguf").replace(tmp_path / "ours-00003-of-00003.gguf")
    assert cause in refusal(first)
