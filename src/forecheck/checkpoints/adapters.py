"""Recognises a folder or repository that holds an adapter, so that a base model never answers in its place."""

from pathlib import Path

from forecheck.checkpoints import hub
from forecheck.checkpoints.model_names import HubName
from forecheck.errors import ModelError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# An adapter's weights, as PEFT (two formats) and MLX name them.
_ANY_WEIGHTS = (WEIGHTS, "adapter_model.bin", "adapters.safetensors")
_MODEL_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")

MERGE_REMEDY = "Merge it into its base model, as PEFT's merge_and_unload() does, and name the merged folder."


def download_config(name: HubName) -> Path | None:
    """Fetches the config of a repository that is an adapter. Returns None for any other."""
    if not (hub.file_metadata(name, CONFIG) and any(hub.file_metadata(name, file) for file in _ANY_WEIGHTS)):
        return None
    if any(hub.file_metadata(name, file) for file in _MODEL_WEIGHTS):
        raise _ambiguity(name.repository)
    return hub.download(name, CONFIG)


def is_adapter(name: str, folder: Path) -> bool:
    """Whether the folder holds an adapter and no model. Raises if it has both.

    A config beside a model is taken as a merge's leftover, except in the Hub's cache, which may lack some files.
    """
    if not (folder / CONFIG).is_file():
        return False
    if not any((folder / file).is_file() for file in _MODEL_WEIGHTS):
        return True
    if hub.is_snapshot(folder) or any((folder / file).exists() for file in _ANY_WEIGHTS):
        raise _ambiguity(name)
    return False


def _ambiguity(name: str) -> ModelError:
    return ModelError(
        f"{name} holds an adapter ({CONFIG}) beside a model, which may have it merged in already. Name a folder that "
        f"has the model without {CONFIG}, and to apply the adapter too, give {name} as --lora."
    )
