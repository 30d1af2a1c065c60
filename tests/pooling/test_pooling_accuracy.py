"""Embedding models and rerankers against transformers, and their independence of batches and threads."""

import json
import re

import numpy as np
import pytest

from converted import record_pooling
from forecheck import Engine, ModelError
from forecheck.checkpoints.gguf.header import read_header
from support.gguf_files import edited_gguf
from support.models import edited_copy
from support.pooling import (
    EMBEDDERS,
    MODELS,
    TEXTS,
    our_outputs,
    reference_logits,
    reference_outputs,
    reference_vectors,
)

QUERY = "How do bees make honey?"
DOCUMENTS = [
    "The bridge was opened to traffic in 1932.",
    "Bees collect nectar, add enzymes to it and fan it with their wings until it thickens into honey.",
    "Honey is sweeter than table sugar.",
    "A hive has one queen and thousands of worker bees. " * 60,
]


@pytest.mark.parametrize("name", MODELS)
def test_a_tiny_model_matches_transformers(pooling_model, name):
    found = our_outputs(Engine(pooling_model(name), weights="f32"))
    np.testing.assert_allclose(found, reference_outputs(pooling_model(name), name), rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", [name for name in record_pooling.CASES if name != "bert-reranker"])
def test_a_file_from_the_converter_matches_transformers(pooling_model, name):
    converted, original = Engine(record_pooling.HERE / f"{name}.gguf"), pooling_model(name)
    assert [converted.encode(text) for text in TEXTS] == list(map(Engine(original).encode, TEXTS))
    np.testing.assert_allclose(our_outputs(converted), reference_outputs(original, name), rtol=0, atol=3e-3)


def test_ollamas_layout_of_embedding_gemma_means_the_same(tmp_path):
    file, names = (
        record_pooling.HERE / "gemma.gguf",
        {"dense_2": "dense.0", "dense_3": "dense.1", "output_norm": "norm"},
    )
    own = {key: value for key, value in read_header(file).metadata.values.items() if key.startswith("gemma-embedding.")}
    keys = {key.replace("gemma-embedding", "gemma3"): value for key, value in own.items() if ".dense_" not in key}

    def renamed(tensors):
        return {re.sub(r"^\w+", lambda part: names.get(part[0], part[0]), name): each for name, each in tensors.items()}

    metadata = dict.fromkeys(own) | keys | {"general.architecture": "gemma3"}
    theirs = edited_gguf(file, tmp_path / "theirs.gguf", metadata, renamed)
    assert our_outputs(Engine(theirs)).tobytes() == our_outputs(Engine(file)).tobytes()


def test_a_converted_bert_reranker_is_refused_since_it_lacks_a_layer():
    with pytest.raises(ModelError, match="converter drops that layer"):
        Engine(record_pooling.HERE / "bert-reranker.gguf")


def test_nomic_berts_own_keys_mean_the_same(pooling_model, tmp_path):
    folder = edited_copy(pooling_model("nomic-bert"), tmp_path)
    kept = {"model_type": "nomic_bert", "vocab_size": 272}
    (folder / "config.json").write_text(json.dumps(kept | record_pooling.NOMIC_KEYS))
    assert our_outputs(Engine(folder)).tobytes() == our_outputs(Engine(pooling_model("nomic-bert"))).tobytes()


@pytest.mark.parametrize("name", EMBEDDERS)
def test_a_vector_has_the_same_bits_in_any_batch(pooling_model, name):
    random, engine = np.random.default_rng(0), Engine(pooling_model(name), threads=3)
    texts = [random.integers(5, 90, length).tolist() for length in (1, 2, 7, 63, 64, 65, 130, 255, 257, 300, 9, 3)]
    single = Engine(pooling_model(name), threads=1)
    alone = np.concatenate([single.embed([text]).vectors for text in texts])
    for order in (np.arange(len(texts)), random.permutation(len(texts)), random.permutation(len(texts))):
        assert engine.embed([texts[i] for i in order]).vectors.tobytes() == alone[order].tobytes()


def test_a_real_embedding_model():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [QUERY, *DOCUMENTS, "", "naïve Größe 東京 🙂"]
    result = Engine(name).embed(texts, truncate=True)
    assert (result.vectors * reference_vectors(name, texts, "mean", truncation=True, max_length=256)).sum(
        1
    ).min() > 0.999
    assert result.truncated == [4]


def test_a_real_reranker():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    ranked, expected = (
        Engine(name).rerank(QUERY, DOCUMENTS, truncate=True),
        reference_logits(name, QUERY, DOCUMENTS, truncation=True),
    )
    assert [each.index for each in ranked] == np.argsort(-expected).tolist()
    np.testing.assert_allclose([each.score for each in ranked], np.sort(expected)[::-1], rtol=0, atol=0.1)
