"""Records tiny models with rotated matrices, 1-bit and 2-bit blocks, or NVFP4, with llama.cpp's logprobs. From `tests`:

python -m converted.record_low_bits LLAMA_CPP_SOURCE ITS_PROGRAMS
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

from converted import record

HERE = record.HERE / "low_bits"
_TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "vocab_size": 272}
_SMALL_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 16}
# Each file's case in `record.CASES`, its width, and further settings.
CASES = {
    "rotated": (
        "qwen35",
        128,
        _TWO_LAYERS | {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "tie_word_embeddings": False},
    ),
    "rotated-experts": ("qwen35moe", 32, _TWO_LAYERS | _SMALL_EXPERTS | {"tie_word_embeddings": True}),
    "nvfp4": ("qwen3moe", 64, {"num_hidden_layers": 1, "head_dim": 16, "tie_word_embeddings": False}),
}
_MATRIX = re.compile(r"(lm_head|.*\.(\w+_proj|in_proj_qkv|in_proj_z))\.weight")


def declare_rotations(folder, tensors, is_tied):
    """The weights are random, so they need not really be rotated. V is left out, to part it from Q and K."""
    random, names = np.random.default_rng(0), [name for name in tensors if _MATRIX.fullmatch(name)]
    names = {re.sub(r"experts\.\d+\.", "experts.", name) for name in names if "v_proj" not in name}
    listed = [{"name": name, "axis": -1} for name in sorted(names)]
    listed.append({"name": "model.embed_tokens.weight", "axis": -1, "role": "inverse-after-lookup"})
    block = 16 if is_tied else 64
    widths = sorted({each.shape[-1] for each in tensors.values() if each.shape[-1] % block == 0})
    transform = {"name": "normalized-signed-sylvester-walsh-hadamard", "block_size": block, "sign_mode": "explicit"}
    manifest = {"schema_version": 3 if is_tied else 2, "kind": "hadamard-weight-fold", "tied_output": is_tied}
    manifest |= {"status": "requires-matching-runtime", "transform": transform, "tensors": listed}
    manifest["signs"] = {width: random.choice([-1, 1], width).tolist() for width in widths}
    (folder / "hadamard_packing.json").write_text(json.dumps(manifest))


def store_as_nvfp4(folder, tensors):
    """Replaces the matrices with random ones in the layout of NVIDIA's ModelOpt."""
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    for name in list(filter(_MATRIX.fullmatch, tensors)):
        (rows, columns), size = tensors[name].shape, tensors[name].std()
        tensors[name] = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
        tensors[f"{name}_scale"] = (torch.rand(rows, columns // 16) * 200).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_2"] = size / 340 * (0.5 + torch.rand(()))
        tensors[name.replace(".weight", ".input_scale")] = torch.rand(())
    tensors |= {f"model.layers.0.self_attn.{part}_proj.{part}_scale": torch.rand(()) for part in "kv"}
    save_file(tensors, folder / "model.safetensors")
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))


def main(source, programs, names):
    from safetensors.torch import load_file

    HERE.mkdir(exist_ok=True)
    for name in names or CASES:
        case, width, settings = CASES[name]
        with tempfile.TemporaryDirectory() as scratch:
            folder, path, quantise = Path(scratch), HERE / f"{name}.gguf", programs / "llama-quantize"
            record.write_folder(case, width, folder, **settings)
            tensors = load_file(folder / "model.safetensors")
            if name == "nvfp4":
                store_as_nvfp4(folder, tensors)
            else:
                declare_rotations(folder, tensors, settings["tie_word_embeddings"])
            record.run_converter(source, folder, path, *(["--no-mtp"] if "qwen35" in case else []))
            if name == "rotated":
                types = ["--pure", "--tensor-type", "ffn_=q1_0", "--token-embedding-type", "q1_0"]
                record.run(quantise, *types, path.rename(folder / "f16.gguf"), path, "Q2_0", 1)
            # The same values as floats, so that llama.cpp's own rounding is left out.
            record.run(quantise, "--allow-requantize", path, folder / "floats.gguf", "F32", 1)
            tokens, logprobs = record.llama_cpp_logprobs(programs, folder / "floats.gguf", folder)
            recorded = {"tokens": tokens, "logprobs": record.top_logprobs(logprobs)}
            path.with_suffix(".json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
