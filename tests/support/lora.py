"""Adapters with random weights, laid out as PEFT saves them."""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

RECORDINGS = Path(__file__).parents[1] / "converted" / "lora" / "recordings.jsonl"
PREFIX = "base_model.model."
LORA = {"peft_type": "LORA", "r": 3, "lora_alpha": 5}


def recordings():
    """By case: the config and the tensors' shapes that PEFT saved, and the logprobs that it and llama.cpp gave."""
    return {each["case"]: each for each in map(json.loads, RECORDINGS.read_text().splitlines())}


def factor_shapes(layer, outputs, inputs, rank=3):
    return {f"{layer}.lora_A.weight": (rank, inputs), f"{layer}.lora_B.weight": (outputs, rank)}


def write_adapter(folder, config, shapes, seed=0):
    def values(name, shape):
        drawn = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(shape, np.float32)
        if len(shape) == 1:
            return 0.3 * drawn + ("norm" in name)
        return drawn * np.float32(0.15 if "lora_B" in name or "lora_embedding" in name else shape[-1] ** -0.5)

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = {PREFIX + name: values(name, tuple(shape)) for name, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder
