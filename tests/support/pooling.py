"""Tiny random embedding models and rerankers in sentence-transformers' layout, and their outputs by transformers."""

import json
import string

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from support.models import byte_tokenizer, randomise

TEXTS = ["hello world", "The OWL said: how low, 12 old worlds! Größe 🙂", "a", "hello, old cat. " * 25]
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES |= {"vocab_size": 272, "max_position_embeddings": 512}
_DECODER = {"num_key_value_heads": 2, "head_dim": 8}
_GEMMA = _DECODER | {"use_bidirectional_attention": True, "sliding_window": 12, "query_pre_attn_scalar": 8}
_GEMMA |= {"num_hidden_layers": 6, "intermediate_size": 32}  # Only the sixth layer has no window.
# Each model's architecture, settings, pooling mode (None for a reranker), and the widths of its dense layers.
MODELS = {
    "bert": ("bert", {}, "mean", []),
    "bert-cls": ("bert", {"hidden_act": "gelu_new"}, "cls", [24]),
    "xlm-roberta": ("xlm-roberta", {"type_vocab_size": 1}, "cls", []),
    "nomic-bert": ("nomic_bert", {}, "mean", []),
    "qwen3": ("qwen3", _DECODER, "lasttoken", []),
    "qwen3-mean": ("qwen3", _DECODER, "mean", []),
    "gemma": ("gemma3_text", _GEMMA, "mean", [64, 32]),
    "bert-reranker": ("bert", {"num_labels": 1}, None, []),
    "xlm-roberta-reranker": ("xlm-roberta", {"type_vocab_size": 1, "num_labels": 1}, None, []),
}
EMBEDDERS = [name for name, (_, _, mode, _) in MODELS.items() if mode]
RERANKERS = [name for name in MODELS if name not in EMBEDDERS]
_PIECES = ["hello", "world", "the", "old", "cat", "low", *string.ascii_lowercase, *string.digits, *",.!:"]


def wordpiece_tokenizer():
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    spellings = [*specials, *_PIECES, *(f"##{piece}" for piece in _PIECES)]
    tokenizer = Tokenizer(models.WordPiece({each: i for i, each in enumerate(spellings)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(specials)
    return tokenizer, dict(zip(["pad", "unk", "cls", "sep", "mask"], specials, strict=True))


def unigram_tokenizer():
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = ["▁", *_PIECES, *(f"▁{piece}" for piece in _PIECES)]
    scored = [(each, 0.0) for each in specials] + [(each, -1 - i / 64) for i, each in enumerate(pieces)]
    tokenizer = Tokenizer(models.Unigram(scored, 3))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Strip(), pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.add_special_tokens(specials)
    return tokenizer, dict(zip(["bos", "pad", "eos", "unk"], specials, strict=True))


def decoder_tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A <|end|>", special_tokens=[("<|end|>", 2)])
    return tokenizer, {"eos": "<|end|>"}


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_pooling_model(folder, name):
    architecture, settings, mode, widths = MODELS[name]
    build = {"bert": wordpiece_tokenizer, "nomic_bert": wordpiece_tokenizer, "xlm-roberta": unigram_tokenizer}
    tokenizer, named = build.get(architecture, decoder_tokenizer)()
    ids = {
        f"{key}_token_id": tokenizer.token_to_id(named[key]) if key in named else None for key in ("bos", "eos", "pad")
    }
    config = AutoConfig.for_model(architecture, **_SIZES | ids | settings)
    model = (AutoModel if mode else AutoModelForSequenceClassification).from_config(config)
    randomise(model, 0)
    model.save_pretrained(folder)
    if architecture == "gemma3_text":  # transformers saves the window after it has halved it.
        write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | settings)
    tokenizer.save(str(folder / "tokenizer.json"))
    named_tokens = {f"{key}_token": spelling for key, spelling in named.items()}
    write_json(folder / "tokenizer_config.json", named_tokens | {"tokenizer_class": "PreTrainedTokenizerFast"})
    if mode:
        _write_modules(folder, mode, widths, has_tanh=name == "bert-cls")
    return folder


def _write_modules(folder, mode, widths, has_tanh):
    flag = {"mean": "mean_tokens", "cls": "cls_token"}.get(mode, mode)
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 32, f"pooling_mode_{flag}": True})
    random = torch.Generator().manual_seed(0)
    for index, (inputs, outputs) in enumerate(zip([32, *widths], widths, strict=False), 2):
        activation = "torch.nn.modules." + ("activation.Tanh" if has_tanh else "linear.Identity")
        settings = {"in_features": inputs, "out_features": outputs, "bias": has_tanh, "activation_function": activation}
        write_json(folder / f"{index}_Dense/config.json", settings)
        tensors = {"linear.weight": torch.randn(outputs, inputs, generator=random) / inputs**0.5}
        tensors |= {"linear.bias": torch.randn(outputs, generator=random)} if has_tanh else {}
        save_file(tensors, folder / f"{index}_Dense/model.safetensors")
    kinds = ["Transformer", "Pooling", *["Dense"] * len(widths), "Normalize"]
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)


def _inputs(folder, *texts, **options):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    inputs = tokenizer(*texts, return_tensors="pt", return_token_type_ids=len(texts) == 2, **options)
    return {key: value for key, value in inputs.items() if key != "attention_mask"}


@torch.no_grad()
def reference_vectors(folder, texts, mode, dense_layers=0, **options):
    model, vectors = AutoModel.from_pretrained(folder), []
    for text in texts:
        hidden = model(**_inputs(folder, text, **options)).last_hidden_state[0]
        vector = {"mean": hidden.mean(0), "cls": hidden[0], "lasttoken": hidden[-1]}[mode]
        for index in range(2, 2 + dense_layers):
            layer = load_file(f"{folder}/{index}_Dense/model.safetensors")
            vector = layer["linear.weight"] @ vector
            vector = (vector + layer["linear.bias"]).tanh() if "linear.bias" in layer else vector
        vectors.append(vector / vector.norm())
    return np.stack(vectors)


@torch.no_grad()
def reference_logits(folder, query, documents, **options):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    return np.array([model(**_inputs(folder, query, each, **options)).logits.item() for each in documents])


def reference_outputs(folder, name):
    """A tiny model's vectors for `TEXTS`, or a reranker's scores for them with the first as the query."""
    _, _, mode, widths = MODELS[name]
    if mode:
        return reference_vectors(folder, TEXTS, mode, len(widths))
    return 1 / (1 + np.exp(-reference_logits(folder, TEXTS[0], TEXTS)))


def our_outputs(engine):
    if engine.info.task == "embed":
        return engine.embed(TEXTS).vectors
    return np.array([score for _, score in sorted((each.index, each.score) for each in engine.rerank(TEXTS[0], TEXTS))])
