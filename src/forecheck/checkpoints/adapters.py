"""Refuses a model that comes with an adapter, such as a LoRA. Otherwise the base model would silently answer."""

from pathlib import Path

from forecheck.checkpoints import hub
from forecheck.checkpoints.model_names import HubName
from forecheck.errors import ModelError

_CONFIG = "adapter_config.json"
# An adapter's weights, as PEFT (two formats) and MLX name them.
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")

MERGE_REMEDY = "Merge it into its base model, as PEFT's merge_and_unload() does, and name the merged folder."


def download_config(name: HubName) -> Path | None:
    """Fetches an adapter's config if the repository has its weights too, so that the refusal also holds offline."""
    if hub.file_metadata(name, _CONFIG) and any(hub.file_metadata(name, file) for file in _WEIGHTS):
        return hub.download(name, _CONFIG)
    return None


def refuse_adapter(name: str, folder: Path) -> None:
    """Raises if the folder holds an adapter. Outside the Hub's cache, a config alone is taken as a merge's leftover."""
    if not (folder / _CONFIG).is_file():
        return
    refusal = f"{name} holds an adapter ({_CONFIG}), which Forecheck cannot apply. {MERGE_REMEDY}"
    if not (folder / "config.json").is_file():
        raise ModelError(refusal)
    if hub.is_snapshot(folder) or any((folder / file).exists() for file in _WEIGHTS):
        raise ModelError(f"{refusal} To run the model beside it as it is, name a folder that has it without {_CONFIG}.")
