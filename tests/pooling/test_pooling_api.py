"""What `Engine.embed`, `Engine.rerank` and `forecheck embed` take and refuse."""

import asyncio
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tokenizers import Tokenizer

import forecheck
from converted import record_pooling
from forecheck import ContextLengthError, Engine, ForecheckError, ModelError, OptionError, PromptError
from forecheck.backends.native import NativeBackend
from support import commands
from support.gguf_files import edited_gguf
from support.models import edited_copy
from support.pooling import RERANKERS, TEXTS, write_json


@pytest.fixture(scope="module")
def engine(pooling_model):
    return Engine(pooling_model("bert"), context=16)


def test_a_long_text_is_an_error_unless_it_may_be_cut(engine):
    with pytest.raises(ContextLengthError, match="Text 1 has at least 17 tokens, and the model reads 16"):
        engine.embed(["a " * 14, "a " * 15])
    result = engine.embed(["a " * 14, "a " * 1_000_000], truncate=True)
    assert (result.truncated, result.prompt_tokens) == ([1], 32)
    assert result.vectors[0].tobytes() == result.vectors[1].tobytes()


@pytest.mark.parametrize("name", RERANKERS)
@pytest.mark.parametrize(("query", "document"), [(2, 30), (30, 2), (9, 30), (30, 9), (9, 9)])
def test_a_pair_is_cut_as_the_tokenizer_would(pooling_model, name, query, document):
    tokenizer = Tokenizer.from_file(str(pooling_model(name) / "tokenizer.json"))
    tokenizer.enable_truncation(16)
    encoding = tokenizer.encode("cat " * query + "cat", "old " * document + "old")
    kept = [" ".join([word] * encoding.sequence_ids.count(i)) for i, word in enumerate(["cat", "old"])]
    reranker = Engine(pooling_model(name), context=16)
    (found,) = reranker.rerank("cat " * query + "cat", ["old " * document + "old"], truncate=True)
    assert (found.score, found.is_truncated) == (reranker.rerank(kept[0], kept[1:])[0].score, True)


def test_dimensions_are_kept_from_the_front_and_normalised_again(engine):
    whole, short = (engine.embed("hello", dimensions=count).vectors[0] for count in (None, 8))
    np.testing.assert_allclose(short, whole[:8] / np.linalg.norm(whole[:8]), rtol=1e-5)
    assert np.linalg.norm(engine.embed("hello", normalize=False).vectors) > 2
    assert engine.embed([]).vectors.shape == (0, engine.model_info.dimensions) == (0, 32)


def test_token_ids_are_read_as_they_are_and_a_special_spelling_is_text(engine):
    ids = engine.encode("hello [SEP] world")
    assert ids.count(3) == 1
    assert engine.embed([ids]).vectors.tobytes() == engine.embed("hello [SEP] world").vectors.tobytes()


def test_prefixes_and_the_length_come_from_the_models_files(engine, pooling_model, tmp_path):
    shutil.copytree(pooling_model("bert"), tmp_path, dirs_exist_ok=True)
    prompts = {"prompts": {"query": "cat: ", "passage": "old: ", "other": "low "}, "default_prompt_name": "other"}
    write_json(tmp_path / "config_sentence_transformers.json", prompts)
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 20})
    prefixed = Engine(tmp_path)
    assert prefixed.info.context == 20
    for name, text in [("query", "cat: a"), ("document", "old: a"), (None, "low a")]:
        assert prefixed.embed("a", prompt_name=name).vectors.tobytes() == engine.embed(text).vectors.tobytes()
    assert engine.embed("a", prompt_name="query").vectors.tobytes() == engine.embed("a").vectors.tobytes()


def test_a_missing_prefix_or_length_falls_back_as_in_sentence_transformers(engine, pooling_model, tmp_path):
    shutil.copytree(pooling_model("bert"), tmp_path, dirs_exist_ok=True)
    write_json(tmp_path / "config_sentence_transformers.json", {"prompts": {"x": "low "}, "default_prompt_name": "x"})
    write_json(tmp_path / "tokenizer_config.json", {"model_max_length": 24})
    prefixed = Engine(tmp_path)
    assert prefixed.embed("a", prompt_name="query").vectors.tobytes() == engine.embed("low a").vectors.tobytes()
    assert prefixed.info.context == 24


def test_a_context_that_is_cut_for_memory_gets_a_warning(pooling_model, tmp_path, caplog):
    folder = edited_copy(pooling_model("nomic-bert"), tmp_path, max_position_embeddings=8192)
    assert Engine(folder, memory_gb=0.03).info.context == 4096
    assert "reads 4096 tokens of a text, and not 8192" in caplog.text


def test_a_reranker_that_is_a_language_model_still_generates(tiny_of, tmp_path):
    folder = edited_copy(tiny_of("llama"), tmp_path)
    write_json(folder / "modules.json", [{"type": "Transformer"}, {"type": "LogitScore", "path": "1_LogitScore"}])
    assert Engine(folder, None).generate("hello", max_tokens=1).token_ids


def test_a_decoder_with_a_classifier_is_refused_as_such(pooling_model, tmp_path):
    folder = edited_copy(pooling_model("qwen3"), tmp_path / "folder", architectures=["Qwen3ForSequenceClassification"])
    file = edited_gguf(record_pooling.HERE / "qwen3.gguf", tmp_path / "file.gguf", {"qwen3.pooling_type": 4})
    for model in (folder, file):
        with pytest.raises(ModelError, match="only rerankers that are encoders"):
            Engine(model)


@pytest.mark.parametrize(
    ("texts", "options", "error", "cause"),
    [
        (5, {}, PromptError, "texts must be a list"),
        (["a", None], {}, PromptError, "Text 1 must be a string"),
        (["\ud800"], {}, PromptError, "Text 0 is not valid Unicode"),
        ([[]], {}, PromptError, "Text 0 has no tokens"),
        ([[272]], {}, OptionError, "token id"),
        ("a", {"dimensions": 33}, OptionError, "from 1 to 32"),
        ("a", {"prompt_name": "title"}, OptionError, "prompt_name"),
        ("a", {"truncate": "yes"}, OptionError, "truncate"),
    ],
)
def test_bad_input_is_refused(engine, texts, options, error, cause):
    with pytest.raises(error, match=cause):
        engine.embed(texts, **options)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("modules.json", [], "how to pool a text, in modules.json"),
        ("modules.json", {}, "no list of modules"),
        ("modules.json", [{"type": "Transformer"}, {"type": "Pooling", "path": "../x"}], "no folder of this model"),
        ("modules.json", [{"type": "Transformer"}, {"type": "SpladePooling"}], "Transformer, SpladePooling"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "pooling mode 'max'"),
        ("1_Pooling/config.json", {"pooling_mode": "mean", "include_prompt": False}, "include_prompt"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.ReLU"}, "activation 'ReLU'"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
    ],
)
def test_a_setting_is_refused_by_name(pooling_model, tmp_path, file, content, cause):
    write_json(edited_copy(pooling_model("bert-cls"), tmp_path) / file, content)
    with pytest.raises(ModelError, match=cause):
        Engine(tmp_path)


def test_each_kind_of_model_refuses_the_others_work(engine, pooling_model, tiny_of):
    with pytest.raises(OptionError, match="is an embedding model, and that needs a language model"):
        engine.generate("hello")
    with pytest.raises(OptionError, match="is an embedding model, and that needs a reranker"):
        engine.rerank("a", ["b"])
    with pytest.raises(OptionError, match="is a language model, and that needs an embedding model"):
        Engine(tiny_of("llama"), None).embed("a")
    with pytest.raises(ModelError, match="cannot be a draft"):
        Engine(tiny_of("llama"), pooling_model("qwen3"))


def test_pulling_describes_the_model_as_loading_does(pooling_model):
    pulled, loaded = forecheck.pull(pooling_model("bert-cls")), Engine(pooling_model("bert-cls"))
    assert (pulled.model_info, pulled.context) == (loaded.model_info, loaded.info.context)
    assert (pulled.model_info.task, pulled.model_info.dimensions) == ("embed", 24)


def test_threads_share_an_engine_until_it_is_closed(pooling_model):
    with Engine(pooling_model("qwen3")) as engine, ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda text: engine.embed([text] * 20).vectors[7], TEXTS * 3))
        assert np.stack(results).tobytes() == engine.embed(TEXTS * 3).vectors.tobytes()
    with pytest.raises(ForecheckError, match="closed"):
        engine.embed("a")


def test_a_small_request_overtakes_a_large_one_and_cancelling_stops_it(engine, monkeypatch):
    passes, run = [], NativeBackend.run_with_inputs
    monkeypatch.setattr(NativeBackend, "run_with_inputs", lambda *arguments: passes.append(1) or run(*arguments))

    async def main():
        large = asyncio.ensure_future(engine.aembed(["a " * 14] * 16_000))
        small = await engine.aembed("hello")
        large.cancel()
        await asyncio.wait([large])
        return small

    assert asyncio.run(main()).vectors.shape == (1, 32)
    assert len(passes) < 1000


def test_the_command_prints_a_vector_for_each_line(engine, pooling_model, tmp_path):
    (tmp_path / "lines.txt").write_bytes("\ufeffhello\r\n\r\nold cat\r\n".encode())
    printed = commands.forecheck(
        "embed", "-m", pooling_model("bert"), "world", "--lines", "--file", tmp_path / "lines.txt"
    )
    vectors = np.array(list(map(json.loads, printed[0].splitlines())), np.float32)
    assert vectors.tobytes() == engine.embed(["world", "hello", "old cat"]).vectors.tobytes()
