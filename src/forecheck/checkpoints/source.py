"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import json
import logging
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from forecheck import machine
from forecheck.checkpoints import hub
from forecheck.errors import ModelError
from forecheck.files import json_fault, read_text

GGUF_MAGIC = b"GGUF"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"

_log = logging.getLogger("forecheck")
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_REQUIRED = ["config.json", "tokenizer.json"]
_OPTIONAL = [
    "chat_template.jinja",
    TOOL_TEMPLATE,
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    _INDEX,
]


class Source:
    """A model's folder. From the Hub, the small files come at once, and the weights when asked for.

    A model that is wholly in the Hub's cache is used without touching the network.
    """

    def __init__(self, name: str, needs_tokenizer: Callable[[dict[str, Any]], bool] = lambda _: True) -> None:
        """`needs_tokenizer` tells that from its config."""
        self.name = name
        path = _local_path(name)
        self._on_hub = not _exists(path.is_dir)
        if not self._on_hub:
            self.folder = path
        elif _exists(path.is_file):
            raise ModelError(f"{name} is a file, but not GGUF. Name the folder that holds config.json, or a GGUF file.")
        elif not hub.HUB_ID.fullmatch(name):
            raise ModelError(f"There is no folder {name!r}, and it is not a Hub id such as owner/model.")
        else:
            self.folder = _hub_folder(name, needs_tokenizer)

    def require(self, file: str) -> Path:
        if not (self.folder / file).is_file():
            self._refuse_gguf_folder()
            raise ModelError(f"{self.name} has no {file}. Name a complete model in the Hugging Face format.")
        return self.folder / file

    def json(self, file: str) -> dict[str, Any]:
        """The file's object, or an empty one if there is no such file."""
        return _read_json(self.folder / file)

    def lacks_weights(self) -> bool:
        return self._on_hub and not _has_files(self.folder, _weight_names(self.folder))

    def weight_files(self) -> list[Path]:
        names = _weight_names(self.folder)
        for name in names:
            if self._on_hub and not _has_files(self.folder, [name]):
                hub.download(self.name, name, revision=self.folder.name)
        if names == [_WEIGHTS] and not _has_files(self.folder, names):
            self._refuse_gguf_folder()
            raise ModelError(
                f"{self.name} has no {_WEIGHTS}. Pickled weights (.bin, .pt) can run code, so they are "
                "never loaded: convert them to safetensors."
            )
        return [self.require(name) for name in names]

    def _refuse_gguf_folder(self) -> None:
        files = hub.list_files(self.name) if self._on_hub else (path.name for path in self.folder.glob("*.gguf"))
        _refuse_gguf_folder(self.name, self.name + ":" if self._on_hub else self.name.rstrip("/") + "/", files)


class GgufSource:
    """A GGUF file, named by its path or as `owner/repository:file.gguf`. A cached one needs no network."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.path, self._repository, self._file = _local_path(name), "", ""
        self._is_new = False
        if _exists(self.path.is_file):
            return
        if (parts := _split_hub_name(name)) is None:
            raise ModelError(f"There is no file {name!r}. For a file on the Hub, write owner/repository:file.gguf.")
        self._repository, self._file = parts
        is_plain = self._file.lower().endswith(".gguf") and not {"", ".", ".."} & set(re.split(r"[/\\]", self._file))
        found = (hub.cached_file(*parts) or self._download()) if is_plain else None
        if found is None:
            choices = _gguf_choices(f"{self._repository}:", hub.list_files(self._repository))
            remedy = choices or "Write owner/repository:file.gguf, with the file's whole name."
            raise ModelError(f"{self._repository} has no GGUF file {self._file!r}. {remedy}")
        self.path = found

    def _download(self) -> Path | None:
        """Only a file's header tells what it needs exactly, but that is never less than its size."""
        files = [self._file]
        if split := re.fullmatch(r"(.*)-\d{5}(-of-(00\d{3})\.gguf)", self._file):
            files = [f"{split[1]}-{number:05}{split[2]}" for number in range(1, int(split[3]) + 1)]
        size, available = sum(hub.file_size(self._repository, file) for file in files), machine.available_memory()
        if size > available:
            raise ModelError(
                f"{self.name} needs over {size / 1e9:.1f} GB of memory, but {available / 1e9:.1f} GB is available. "
                "Use a file with fewer bits per weight, or a smaller model."
            )
        self._is_new = True
        return hub.download(self._repository, self._file)

    def new_neighbours(self) -> list[str]:
        """The names of the repository's GGUF files. Only a download lists them, so a cached model needs no network."""
        listed = hub.list_files(self._repository) if self._is_new else []
        return [f"{self._repository}:{file}" for file in listed if file.endswith(".gguf")]

    def shard(self, file: str) -> Path:
        """A file beside the named one, and from the same revision."""
        path = self.path.with_name(file)
        if self._repository and not path.is_file():
            *folders, _ = self._file.split("/")
            hub.download(self._repository, "/".join([*folders, file]), revision=path.parents[len(folders)].name)
        if not path.is_file():
            raise ModelError(f"{self.name} is split, and its shard {file} is missing. Put all shards in one folder.")
        return path


def names_gguf(name: str) -> bool:
    """A file is also known by its first bytes, since some programs name theirs by a hash."""
    path = _local_path(name)
    if _exists(path.is_file):
        return name.lower().endswith(".gguf") or _exists(lambda: _starts_with(path, GGUF_MAGIC))
    return not _exists(path.is_dir) and (name.lower().endswith(".gguf") or _split_hub_name(name) is not None)


def damaged(path: Path, reason: object) -> ModelError:
    if _starts_with(path, b"version https://git-lfs"):
        return ModelError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    return ModelError(f"{path} is truncated or corrupt ({reason}). Download or copy the model again.")


def _starts_with(path: Path, start: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(start)) == start


def _local_path(name: str) -> Path:
    return Path(name).expanduser() if name.startswith("~/") else Path(name)


def _split_hub_name(name: str) -> tuple[str, str] | None:
    repository, colon, file = name.partition(":")
    return (repository, file) if colon and "/" in repository and hub.HUB_ID.fullmatch(repository) else None


def _refuse_gguf_folder(name: str, prefix: str, files: Iterable[str]) -> None:
    """Such a folder holds one model at several sizes, and the choice is the user's."""
    if choices := _gguf_choices(prefix, files):
        raise ModelError(f"{name} holds GGUF files. {choices}")


def _gguf_choices(prefix: str, files: Iterable[str]) -> str | None:
    """Leaves out vision encoders and all shards but the first, and leads with the commonest size."""
    models = [file for file in files if file.endswith(".gguf") and not re.search(r"mmproj|-(?!00001)\d{5}-of-", file)]
    if not models:
        return None
    first, *others = sorted(models, key=lambda file: ("q4_k_m" not in file.lower(), file))
    listed = ", ".join(others[:5]) + (", ..." if others[5:] else "")
    return f"Name one, such as {prefix}{first}" + (f" (there is also {listed})." if others else ".")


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
        if isinstance(cause, json.JSONDecodeError) and not _is_cut_short(cause):
            raise ModelError(json_fault(path, cause)) from None
        raise damaged(path, cause) from None
    if not isinstance(content, dict):
        raise damaged(path, "it holds no JSON object")
    return content


def _is_cut_short(cause: json.JSONDecodeError) -> bool:
    """A fault in an object that goes on to its end is more likely a slip of the hand than of a download."""
    if cause.msg == "Extra data":
        return False
    return cause.msg.startswith("Unterminated string") or "}" not in cause.doc[cause.pos :]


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


def _hub_folder(repository: str, needs_tokenizer: Callable[[dict[str, Any]], bool]) -> Path:
    config = hub.cached_file(repository, "config.json")
    if config and _has_files(config.parent, _weight_names(config.parent)) and not needs_tokenizer(_read_json(config)):
        return config.parent
    cached = config.parent if config else None
    if cached and not _has_files(cached, [*_REQUIRED, *_weight_names(cached)]):
        cached = None
    if cached and (_lacks_no_settings(cached) or not hub.is_reachable(repository)):
        return cached
    try:
        return _download_settings(repository)
    except ModelError as failure:
        if not cached:
            raise
        # Working offline is usual. A full disk is not, and may have cost the model its chat template.
        if unsaved := hub.saving_failure(repository, failure.__cause__ or failure):
            _log.warning("Using only the files that were cached. %s", unsaved)
        return cached


def _download_settings(repository: str) -> Path:
    """File by file, all from one commit. A snapshot would need a listing, which some mirrors cannot give."""
    if not (config := hub.download(repository, "config.json")):
        _refuse_gguf_folder(repository, repository + ":", hub.list_files(repository))
        raise ModelError(f"{repository} is no folder, and the Hub has no config.json for it. Check the name.")
    for file in ["tokenizer.json", *_OPTIONAL]:
        hub.download(repository, file, revision=config.parent.name)
    return config.parent


def _lacks_no_settings(folder: Path) -> bool:
    """Another program may have cached only some of a model's files. In doubt, the Hub is asked."""
    settings = _read_json(folder / "tokenizer_config.json")
    has_template = "chat_template" in settings or _has_files(folder, ["chat_template.jinja"])
    return bool(settings) and has_template and _has_files(folder, ["generation_config.json"])
