"""Puts tiny embedding models and rerankers through llama.cpp's converter, for the tests to compare with transformers.

From `tests`:

    python -m converted.record_pooling LLAMA_CPP_SOURCE
"""

import json
import sys
import tempfile
from pathlib import Path

from converted import record
from support.pooling import write_json, write_pooling_model

HERE = record.HERE / "pooling"
CASES = ["bert", "bert-reranker", "xlm-roberta", "xlm-roberta-reranker", "nomic-bert", "qwen3", "gemma"]
# The converter reads nomic-bert's settings only under its makers' names.
NOMIC_KEYS = {"n_embd": 32, "n_inner": 64, "n_layer": 2, "n_head": 4, "n_positions": 8192, "rotary_emb_base": 1000}
NOMIC_KEYS |= {"activation_function": "swiglu", "rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None}
NOMIC_KEYS |= dict.fromkeys(["causal", "prenorm", "rotary_emb_interleaved", "qkv_proj_bias"], False)
NOMIC_KEYS |= {"mlp_fc1_bias": False, "mlp_fc2_bias": False, "layer_norm_epsilon": 1e-12}


def write_sentencepiece_model(folder):
    """XLM-RoBERTa's ids are those of its SentencePiece model plus one, and the converter drops the last piece."""
    from sentencepiece import sentencepiece_model_pb2 as proto

    model, kinds = proto.ModelProto(), proto.ModelProto.SentencePiece
    model.trainer_spec.model_type = proto.TrainerSpec.UNIGRAM
    for piece, kind in [("<unk>", kinds.UNKNOWN), ("<s>", kinds.CONTROL), ("</s>", kinds.CONTROL)]:
        model.pieces.add(piece=piece, type=kind)
    for piece, score in json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"][4:]:
        model.pieces.add(piece=piece, score=score)
    (folder / "sentencepiece.bpe.model").write_bytes(model.SerializeToString())


def main(source, names):
    HERE.mkdir(exist_ok=True)
    for name in names or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_pooling_model(Path(scratch), name)
            config = json.loads((folder / "config.json").read_text())
            if "xlm" in name:
                write_sentencepiece_model(folder)
            changes = {"nomic-bert": NOMIC_KEYS, "qwen3": {"architectures": ["Qwen3ForCausalLM"]}}
            write_json(folder / "config.json", config | changes.get(name, {}))
            record.run_converter(source, folder, HERE / f"{name}.gguf", "--sentence-transformers-dense-modules")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
