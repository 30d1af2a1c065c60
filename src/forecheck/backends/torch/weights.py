"""Has transformers build a model from safetensors, with its own code only."""

import logging
import re
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import torch
from safetensors import safe_open
from transformers import GenerationConfig, PreTrainedModel

from forecheck.backends.torch.blueprint import Blueprint, asking_transformers
from forecheck.checkpoints.adapters import MERGE_REMEDY
from forecheck.checkpoints.safetensors import MISMATCH_REMEDY
from forecheck.checkpoints.tensors import Tensors
from forecheck.errors import ModelError
from forecheck.models.checkpoint import Checkpoint

_ADAPTER_TENSOR = re.compile(r"\.(lora|ia3)_")
_LAYER_WEIGHT = re.compile(r"(?P<layers>.+?)\.(?P<index>\d+)\..*weight")

_log = logging.getLogger("forecheck")


def load_model(
    checkpoint: Checkpoint, blueprint: Blueprint, dtype: torch.dtype, device: torch.device
) -> PreTrainedModel:
    tensors = checkpoint.tensors()  # It fetches the files and checks their headers.
    with asking_transformers(checkpoint.name):
        try:
            model, found = _from_files(tensors, blueprint, dtype)
        finally:
            tensors.require_unchanged()
        for file in tensors.files:
            file.refuse_holes()
        if adapted := list(filter(_ADAPTER_TENSOR.search, found["unexpected_keys"])):
            raise ModelError(f"{checkpoint.name} holds an adapter ({min(adapted)}). {MERGE_REMEDY}")
        # transformers would go on with random values in their place.
        faults = [f"lacks the tensor {name}" for name in found["missing_keys"]]
        faults += [f"has {name} in the wrong shape" for name, *_ in found["mismatched_keys"]]
        faults += [
            f"has a tensor {name} that its config does not call for"
            for name in _in_own_layers(model, found["unexpected_keys"])
        ]
        if faults:
            raise ModelError(f"{checkpoint.name} {min(faults)}. {MISMATCH_REMEDY}")
        if unused := found["unexpected_keys"]:
            _log.warning("%s has %d tensors that go unused, such as %s.", checkpoint.name, len(unused), min(unused))
        placed: PreTrainedModel = model.to(device)
    return placed


def _in_own_layers(model: PreTrainedModel, unused: Collection[str]) -> list[str]:
    """Leaving out one of these would change the answers, unlike leaving out a vision tower or a value head."""
    stacks = {name: len(module) for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)}
    # Layers for multi-token prediction are numbered after the model's own.
    has_mtp = getattr(model.config.get_text_config(decoder=True), "num_nextn_predict_layers", 0)
    return [
        name
        for name in unused
        if (found := _LAYER_WEIGHT.fullmatch(name))
        and found["layers"] in stacks
        and not (has_mtp and int(found["index"]) >= stacks[found["layers"]])
    ]


def _from_files(tensors: Tensors, blueprint: Blueprint, dtype: torch.dtype) -> Any:
    """The model, and transformers' account of which tensors it found.

    Given the folder, transformers would map the files and leave the model in that mapping, so that writing to one of
    them would change the running model or kill the process. So it gets tensors that are read when it asks for them.
    """
    # A shard that holds only a vision tower is among these, though not among the text model's files.
    paths = {path for file in tensors.files for path in file.versions if path.suffix == ".safetensors"}
    text = blueprint.config.get_text_config()  # Of some multimodal models, only this part is built.
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt", backend="pread")) for path in sorted(paths)]
        return blueprint.model_class.from_pretrained(
            None,
            state_dict={name: file.get_slice(name) for file in files for name in file.keys()},  # noqa: SIM118
            config=text if type(text) is blueprint.model_class.config_class else blueprint.config,
            generation_config=GenerationConfig(),  # type: ignore[no-untyped-call]
            dtype=dtype,
            trust_remote_code=False,
            use_kernels=False,  # Or it fetches code from the Hub, and for the CPU, where the model is for now.
            local_files_only=True,
            ignore_mismatched_sizes=True,  # They are refused afterwards, by name.
            output_loading_info=True,
        )
