"""Qwen4-Exp's n-gram tables, which stay on disk, and the settings that it refuses."""

import os
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from converted.record import HERE as CONVERTED
from forecheck import Engine, ModelError, _core
from forecheck.backends.cache_spec import CacheSpec
from forecheck.backends.native import NativeRuntime
from forecheck.checkpoints.gguf.header import read_header
from forecheck.models.checkpoint import open_checkpoint
from support.models import edited_copy
from support.operations import PATHS, chain
from support.scripts import outcome

ARCHITECTURE, FILE = "qwen4_exp_text", CONVERTED / "qwen4exp.gguf"
PROMPT, OPTIONS = list(range(5, 45)), {"seed": 0, "max_tokens": 4, "logprobs": 2, "ignore_eos": True}
MULTIPLIERS, END = [23703573157769, 20109073645365, 8052911324071], 248044  # the published model's


def ngram_program(path, kind, row_bytes, offsets, sizes, shards):
    """Embeds the n-grams of any tokens in rows of 160 columns. `shards` is (offset in the file, rows) for each."""
    table, graph = _core.DiskTable(_core.Matrix(PATHS[0], kind, 1, 160), kind, row_bytes), _core.Graph(PATHS[0])
    with path.open("rb") as file:
        number = table.add_file(file.fileno(), str(path))
    for shard in shards:
        table.add_rows(number, *shard)
    graph.embed(_core.Matrix(PATHS[0], "f16", END + 9, 1))  # This sets the vocabulary's size.
    embedded = graph.embed_ngrams(table, MULTIPLIERS, offsets, sizes, END)
    return _core.Program(graph, graph.wanted_rows(embedded), _core.ThreadPool(1))


def test_rows_of_a_table_of_the_published_size(tmp_path):
    """The file is sparse: it has IQ4_NL's 29 GB, and only the rows that the text needs are written."""
    sizes, kind = [20_000_003 + 2 * head for head in range(16)], gguf.GGMLQuantizationType.IQ4_NL
    offsets, total = np.cumsum([0, *sizes[:-1]]).tolist(), sum(sizes)
    tokens = [248045, 7, END, 9, 248000, 9]
    # Each token with the two before it, none of which reaches past the start or an end token.
    ngrams = [(248045, END, END), (7, 248045, END), (END, 7, 248045), (9, END, END), (248000, 9, END), (9, 248000, 9)]
    blocks = np.random.default_rng(0).integers(256, size=(len(tokens), 16, 5, 18), dtype=np.uint8)
    blocks[..., 1] = 40  # a finite scale
    with (path := tmp_path / "table").open("wb") as file:
        file.truncate(total * 90)
        for ngram, rows in zip(ngrams, blocks, strict=True):
            last, second, third = (token * each for token, each in zip(ngram, MULTIPLIERS, strict=True))
            for head, row in enumerate(rows):
                index = offsets[head] + (last ^ second ^ (third if head >= 8 else 0)) % sizes[head]
                os.pwrite(file.fileno(), row.tobytes(), (index + 1000) % total * 90)
    program = ngram_program(path, "iq4_nl", 90, offsets, sizes, [(1000 * 90, total - 1000), (0, 1000)])
    np.testing.assert_array_equal(program.run(chain(tokens)), gguf.dequantize(blocks.reshape(len(tokens), -1), kind))
    with pytest.raises(_core.ReadError, match="long run of zeros"):
        program.run(chain([11], start=6))


def test_a_single_row_of_zeros_is_no_damage(tmp_path):
    rows = np.ones((300, 160), np.float32)
    rows[150] = 0
    rows.tofile(path := tmp_path / "table")
    program = ngram_program(path, "f32", 640, [150, 151], [1, 1], [(0, 300)])
    np.testing.assert_array_equal(program.run(chain([5])), rows[150:152].reshape(1, -1))


def test_a_read_that_the_system_refuses(tmp_path):
    table, graph = _core.DiskTable(_core.Matrix(PATHS[0], "f32", 1, 1), "f32", 4), _core.Graph(PATHS[0])
    with (tmp_path / "table").open("wb", buffering=0) as file:  # It cannot be read through this descriptor.
        file.write(b"1234")
        table.add_rows(table.add_file(file.fileno(), "the table"), 0, 1)
    with pytest.raises(ValueError, match="lie in its files"):
        table.add_rows(1, 0, 1)
    with pytest.raises(ValueError, match="inside the table"):
        graph.embed_ngrams(table, [1, 1], [0], [2], 0)
    graph.embed(_core.Matrix(PATHS[0], "f16", 9, 1))
    embedded = graph.wanted_rows(graph.embed_ngrams(table, [1, 1], [0], [1], 0))
    with pytest.raises(_core.ReadError, match="Cannot read the table: Bad file descriptor"):
        _core.Program(graph, embedded, _core.ThreadPool(1)).run(chain([5]))


def with_tensors(source, folder, edit):
    """A copy of a checkpoint in which each tensor is replaced by `edit(name, tensor)`, or left out for None."""
    path = shutil.copytree(source, folder / "model") / "model.safetensors"
    edited = ((name, edit(name, tensor)) for name, tensor in load_file(path).items())
    save_file({name: tensor for name, tensor in edited if tensor is not None}, path, {"format": "pt"})
    return path.parent


def test_the_table_does_not_count_against_memory(tiny_of, tmp_path):
    def grow(name, tensor):
        return tensor.repeat(1000, 1) if "shard_2" in name else tensor

    usual, grown = (
        Engine(tiny_of(ARCHITECTURE), None),
        Engine(with_tensors(tiny_of(ARCHITECTURE), tmp_path, grow), None),
    )
    assert usual.model_info.weight_bytes == grown.model_info.weight_bytes
    sizes = {tensor.name: tensor.size for tensor in read_header(FILE).tensors}
    assert Engine(FILE, None).model_info.weight_bytes == sum(sizes.values()) - sizes["per_layer_token_embd.weight"]


def test_the_planned_cache_is_the_cores(tiny_of):
    checkpoint = open_checkpoint(str(tiny_of(ARCHITECTURE)))
    backend = NativeRuntime(1).load(checkpoint, "q8_0")
    backend.run(chain(range(128)))
    assert backend.cache_bytes() == CacheSpec(checkpoint.architecture.layer_groups).size(128)


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_file_that_changes_fails_the_request(tmp_path, is_cut):
    os.utime(path := shutil.copy(FILE, tmp_path / "model.gguf"), (0, 0))
    engine = Engine(path, None)
    path.write_bytes(FILE.read_bytes()[: 1000 if is_cut else None])
    with pytest.raises(ModelError, match=r"model\.gguf changed while it was being read"):
        engine.generate(PROMPT, **OPTIONS)


def test_a_file_without_the_indexers_block_size_takes_the_published_one(tmp_path):
    def with_ratios(*ratios):
        path = shutil.copy(FILE, tmp_path / f"{ratios}.gguf")
        field = gguf.GGUFReader(path, "r+").fields["qwen4exp.attention.compress_ratios"]
        for index, ratio in zip(field.data, ratios, strict=True):
            field.parts[index][0] = ratio
        return outcome(Engine(path, None).generate(PROMPT, **OPTIONS))

    assert with_ratios(0, 0) == with_ratios(0, 4) != with_ratios(0, 2)
    with pytest.raises(ModelError, match="compress_ratios"):
        with_ratios(2, 4)


def test_a_deleted_file_is_still_read(tmp_path):
    engine = Engine(path := shutil.copy(FILE, tmp_path / "model.gguf"), None)
    path.unlink()
    assert outcome(engine.generate(PROMPT, **OPTIONS)) == outcome(Engine(FILE, None).generate(PROMPT, **OPTIONS))


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("shard_1", lambda rows: rows * torch.nan, "holds NaN or infinity at offset"),
        ("shard_1", lambda rows: None, "do not fit the [0-9]+ rows"),
        ("shard_1", lambda rows: rows.half(), "as f16, which is not supported for a table"),
        ("shard_1", lambda rows: rows[:, :5].clone(), "has the shape"),
        ("ngram_heads_vocab_sizes", lambda sizes: sizes * 0, "do not fit"),
        ("layer_multipliers", lambda numbers: None, "lacks a tensor .*layer_multipliers"),
    ],
)
def test_a_damaged_table(tiny_of, tmp_path, part, change, message):
    folder = with_tensors(tiny_of(ARCHITECTURE), tmp_path, lambda name, each: change(each) if part in name else each)
    with pytest.raises(ModelError, match=message):
        Engine(folder, None).generate(PROMPT, **OPTIONS)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("output_gate_type", "gelu"),
        ("indexer_kv_heads", 2),
        ("indexer_budget", 18),
        ("indexer_compress_ratio", 1),
        ("indexer_head_dim", 8),
        ("hc_count", 1),
        ("ple_layer_ids", [4]),
        ("ple_embed_dim", 41),
        ("ple_conv_kernel_size", 1),
        ("ngram_size", 1),
        ("eos_token_id", None),
    ],
)
def test_a_setting_is_refused_by_name(tiny_of, tmp_path, key, value):
    with pytest.raises(ModelError, match=key):
        _ = open_checkpoint(str(edited_copy(tiny_of(ARCHITECTURE), tmp_path, **{key: value}))).architecture
