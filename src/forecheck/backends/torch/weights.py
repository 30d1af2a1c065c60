"""Has transformers build a model from safetensors, with its own code only."""

import logging
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel
from transformers.utils.import_utils import is_peft_available

from forecheck.backends.torch.blueprint import Blueprint, asking_transformers
from forecheck.errors import ModelError
from forecheck.models.checkpoint import Checkpoint

_log = logging.getLogger("forecheck")


def load_model(
    checkpoint: Checkpoint, blueprint: Blueprint, dtype: torch.dtype, device: torch.device
) -> PreTrainedModel:
    if (adapter := checkpoint.path / "adapter_config.json").exists() and is_peft_available():
        # transformers cannot be told to leave it out, and would read it from a pickle too.
        raise ModelError(f"{checkpoint.name} holds an adapter, which is not supported. Merge it, or remove {adapter}.")
    checkpoint.tensors()  # It fetches the files and checks their headers.
    with asking_transformers(checkpoint.name):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            checkpoint.path,
            config=blueprint.config,
            generation_config=GenerationConfig(),  # type: ignore[no-untyped-call]
            dtype=dtype,
            trust_remote_code=False,
            use_kernels=False,  # Or it fetches code from the Hub, and for the CPU, where the model is for now.
            use_safetensors=True,
            local_files_only=True,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
            output_loading_info=True,
        )
        model, found = loaded
        # transformers would go on with random values in their place.
        faults = [f"lacks the tensor {name}" for name in found["missing_keys"]]
        faults += [f"has {name} in the wrong shape" for name, *_ in found["mismatched_keys"]]
        if faults:
            raise ModelError(
                f"{checkpoint.name} {min(faults)}. Check that config.json and the weights belong together."
            )
        if unused := found["unexpected_keys"]:
            _log.warning("%s has %d tensors that go unused, such as %s.", checkpoint.name, len(unused), min(unused))
        placed: PreTrainedModel = model.to(device)
    return placed
