"""What to advise for a GGUF file that is refused. The PyTorch backend is named only where it is known to work."""

from collections.abc import Collection

# The GGUF architectures that the PyTorch backend runs from safetensors, and transformers' `model_type` for each.
TORCH_ARCHITECTURES = {
    **{name: name for name in ("bloom", "exaone4", "falcon", "gemma", "gemma2", "glm4", "mpt", "nemotron")},
    **{name: name for name in ("cohere2", "olmo", "olmo2", "olmoe", "phimoe", "seed_oss", "stablelm", "starcoder2")},
    "command-r": "cohere",
    "glm4moe": "glm4_moe",
    "gptneox": "gpt_neox",
    "phi2": "phi",
    "qwen2moe": "qwen2_moe",
}
# Parts of the keys of recurrent layers, which the PyTorch backend refuses, and of rotated weights.
_NOT_FOR_TORCH = (".ssm.", ".shortconv.", "prism.")


def for_architecture(name: str) -> str:
    if name in TORCH_ARCHITECTURES:
        return "Its unquantised safetensors run on the PyTorch backend, so name that repository or folder instead."
    return "Use another model, such as Llama 3, Qwen3 or Gemma 3."


def for_setting(keys: Collection[str]) -> str:
    """The advice for a setting that the native backend lacks, in a file with these keys."""
    if any(part in key for key in keys for part in _NOT_FOR_TORCH):
        return "Use another file or model."
    return "Use another file, or the model's unquantised safetensors."
