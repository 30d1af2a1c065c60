"""Puts tiny random models through Ollama's converter, and keeps the files with transformers' logprobs for the tests.

The kept files are from Ollama 0.24, since later releases write llama.cpp's conventions. From `tests`:

    python -m converted.record_ollama THE_OLLAMA_PROGRAM
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from converted import record
from support.models import pack_experts_as_mxfp4, with_vision_encoder, write_tiny

HERE = record.HERE / "ollama"
_VISION = {"num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_QWEN |= {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
# The converter has no name for an untied output layer in Gemma or LFM2.
_GEMMA = {"vocab_size": 272, "vocab_size_per_layer_input": 272, "tie_word_embeddings": True}
_GEMMA |= {"hidden_size_per_layer_input": 4, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 8}
_GLM = {"moe_intermediate_size": 8, "rope_parameters": {"rope_theta": 1e6}, "v_head_dim": 64, "qk_rope_head_dim": 32}
# Each file's architecture, its settings, and any multimodal type around it with the encoder's settings.
CASES = {
    "qwen35moe": (
        "qwen3_5_moe_text",
        record.CASES["qwen35"][1] | _QWEN,
        ("qwen3_5_moe", {"depth": 1, "num_heads": 1, "num_position_embeddings": 4, "out_hidden_size": 32}),
    ),
    "gemma4": ("gemma4_text", _GEMMA, ("gemma4", _VISION | {"position_embedding_size": 4, "head_dim": 4})),
    "gptoss": ("gpt_oss", record.CASES["gpt-oss"][1] | {"num_local_experts": 3, "num_experts_per_tok": 3}, None),
    "lfm2moe": ("lfm2_moe", record.CASES["lfm2moe"][1] | {"moe_intermediate_size": 8}, None),
    "nemotron-moe": ("nemotron_h", record.CASES["nemotron-moe"][1] | {"moe_intermediate_size": 8}, None),
    "glm4moelite": ("glm4_moe_lite", record.CASES["deepseek-v2"][1] | _GLM, None),
    "mistral3": ("ministral3", record.CASES["mistral3"][1], ("mistral3", _VISION)),
}


def write_source(name, folder):
    """Writes a model as its family is published, and returns transformers' language model with the same values."""
    architecture, settings, multimodal = CASES[name]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
    write_tiny(folder, architecture, dtype=torch.float16, **sizes | settings)  # The converter writes f16.
    record.add_tokenizer(folder, name)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if multimodal:
        with_vision_encoder(reference, multimodal[0], multimodal[1] | {"patch_size": 2}).save_pretrained(folder)
    if name == "nemotron-moe":
        record.write_config_as_published(folder, name)
    published = json.loads((folder / "config.json").read_text())
    if name == "gptoss":
        save_file(pack_experts_as_mxfp4(folder, reference), folder / "model.safetensors")
        rope = published.pop("rope_parameters")
        published |= {"rope_theta": rope["rope_theta"], "rope_scaling": rope, "experts_per_token": 3}
        published["initial_context_length"] = rope["original_max_position_embeddings"]
    if name == "gemma4":
        published["text_config"] |= {"global_head_dim": 16, "num_global_key_value_heads": 1}
    if name == "qwen35moe":
        tensors = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.ones(32, 64)}
        save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(published))
    return reference


@contextlib.contextmanager
def serving(program, home):
    """Runs Ollama's server, which does the converting, on loopback. Yields the environment that its client needs."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    own = {"HOME": home, "OLLAMA_MODELS": home / "models", "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    environment = os.environ | own
    with subprocess.Popen(
        [program, "serve"], env=environment, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    ) as server:
        try:
            while subprocess.run([program, "list"], env=environment, capture_output=True).returncode:
                if server.poll() is not None:
                    raise SystemExit("Ollama's server did not start.")
                time.sleep(0.5)
            yield environment
        finally:
            server.terminate()


def convert(program, environment, folder, path):
    (folder / "Modelfile").write_text("FROM .\n")
    subprocess.run([program, "create", path.stem], cwd=folder, env=environment, check=True)
    store = environment["OLLAMA_MODELS"]
    (manifest,) = store.glob(f"manifests/*/library/{path.stem}/latest")
    (layer,) = (each for each in json.loads(manifest.read_text())["layers"] if each["mediaType"].endswith(".model"))
    shutil.copyfile(store / "blobs" / layer["digest"].replace(":", "-"), path)


def main(program, names):
    HERE.mkdir(exist_ok=True)
    tokens = torch.randint(268, (record.CONTEXT,), generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory() as scratch, serving(program, Path(scratch)) as environment:
        for name in names or CASES:
            folder, path = Path(scratch) / name, HERE / f"{name}.gguf"
            with torch.no_grad():
                logits = write_source(name, folder)(tokens[None]).logits[0, record.CONTEXT // 2 : -1]
            convert(program, environment, folder, path)
            logprobs = record.top_logprobs(logits.log_softmax(-1).numpy())
            path.with_suffix(".json").write_text(json.dumps({"tokens": tokens.tolist(), "logprobs": logprobs}) + "\n")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
