"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from forecheck.errors import ModelError
from forecheck.files import read_text

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_REQUIRED = ["config.json", "tokenizer.json"]
_OPTIONAL = [
    "chat_template.jinja",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    _INDEX,
]


class Source:
    """A model's folder. From the Hub, the small files come at once, and the weights when asked for.

    A model that is wholly in the Hub's cache is used without touching the network.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        path = Path(name).expanduser() if name.startswith("~/") else Path(name)
        self._on_hub = not _exists(path.is_dir)
        if not self._on_hub:
            self.folder = path
        elif _exists(path.is_file):
            raise ModelError(f"{name} is a file. Name the folder that holds config.json and the safetensors.")
        elif not _HUB_ID.fullmatch(name):
            raise ModelError(f"There is no folder {name!r}, and it is not a Hub id such as owner/model.")
        else:
            self.folder = _hub_folder(name)

    def require(self, file: str) -> Path:
        if not (self.folder / file).is_file():
            raise ModelError(f"{self.name} has no {file}. Name a complete model in the Hugging Face format.")
        return self.folder / file

    def json(self, file: str) -> dict[str, Any]:
        """The file's object, or an empty one if there is no such file."""
        return _read_json(self.folder / file)

    def weight_files(self) -> list[Path]:
        names = _weight_names(self.folder)
        for name in names:
            if self._on_hub and not _has_files(self.folder, [name]):
                _download_weights(self.name, name, revision=self.folder.name)
        if names == [_WEIGHTS] and not _has_files(self.folder, names):
            raise ModelError(
                f"{self.name} has no {_WEIGHTS}. Pickled weights (.bin, .pt) can run code, so they are "
                "never loaded: convert them to safetensors."
            )
        return [self.require(name) for name in names]


def damaged(path: Path, reason: object) -> ModelError:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            return ModelError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    return ModelError(f"{path} is truncated or corrupt ({reason}). Download or copy the model again.")


def _exists(test: Callable[[], bool]) -> bool:
    try:
        return test()
    except OSError:  # A name too long for a path, or a folder that may not be searched.
        return False


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        content = json.loads(read_text(path, ModelError))
    except (ValueError, RecursionError) as cause:
        raise damaged(path, cause) from None
    if not isinstance(content, dict):
        raise damaged(path, "it holds no JSON object")
    return content


def _has_files(folder: Path, names: list[str]) -> bool:
    return all((folder / name).is_file() for name in names)


def _weight_names(folder: Path) -> list[str]:
    if _has_files(folder, [_WEIGHTS]) or not _has_files(folder, [_INDEX]):
        return [_WEIGHTS]
    shards = _read_json(folder / _INDEX).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise damaged(folder / _INDEX, "it has no weight_map")
    for name in shards.values():
        if not isinstance(name, str) or not re.fullmatch(r"[^/\\*?\[\0]+\.safetensors", name):
            raise damaged(folder / _INDEX, f"{name!r} is no safetensors file in this folder")
    return sorted(set(shards.values()))


def _hub_folder(repository: str) -> Path:
    # The library is slow to import, and folders do not need it.
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        config = try_to_load_from_cache(repository, "config.json")
    except ValueError as cause:
        raise ModelError(f"There is no folder {repository!r}, and it is no valid Hub id.") from cause
    cached = Path(config).parent if isinstance(config, str) else None
    if cached and not _has_files(cached, [*_REQUIRED, *_weight_names(cached)]):
        cached = None
    if cached and _lacks_no_settings(cached):
        return cached
    try:
        return Path(snapshot_download(repository, allow_patterns=_REQUIRED + _OPTIONAL))
    except Exception as cause:  # The HTTP client's errors share no base with the Hub's own.
        if cached:
            return cached
        raise ModelError(_explain_download(repository, _first_failure(cause))) from cause


def _lacks_no_settings(folder: Path) -> bool:
    """Another program may have cached only some of a model's files. In doubt, the Hub is asked."""
    settings = _read_json(folder / "tokenizer_config.json")
    has_template = "chat_template" in settings or _has_files(folder, ["chat_template.jinja"])
    return bool(settings) and has_template and _has_files(folder, ["generation_config.json"])


def _download_weights(repository: str, file: str, revision: str) -> None:
    """On this thread, so that Ctrl-C stops it at once. The caller reports a file that does not exist."""
    from huggingface_hub import errors, hf_hub_download

    try:
        hf_hub_download(repository, file, revision=revision)
    except Exception as cause:
        failure = _first_failure(cause)
        if not (isinstance(failure, errors.HfHubHTTPError) and failure.response.status_code == 404):
            raise ModelError(_explain_download(repository, failure)) from cause


def _first_failure(error: BaseException) -> BaseException:
    """After a failed request the library tries its cache, and reports that miss instead."""
    from huggingface_hub import errors

    return (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error


def _explain_download(repository: str, error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repository} is gated. Accept its licence at https://huggingface.co/{repository}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return (
            f"{repository} is no folder, and the Hub has no such model open to you "
            f"(HTTP {error.response.status_code}). Check the name. For a private model, run `hf auth login`."
        )
    if isinstance(error, OSError) and error.filename:
        return f"Cannot save {repository}: {error.strerror}. Set HF_HOME to a writable folder with room."
    reason = str(error).strip().partition("\n")[0][:160].rstrip(".") or type(error).__name__
    return (
        f"{repository} is no folder, and downloading it failed ({reason}). "
        "Check the connection and HF_HUB_OFFLINE, or name a local folder."
    )
