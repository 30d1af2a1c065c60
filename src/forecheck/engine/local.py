"""Lists the models that are on this machine. It makes no request."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from forecheck.checkpoints import gguf_choice, hub, ollama
from forecheck.checkpoints.names import HubName
from forecheck.checkpoints.source import Source
from forecheck.errors import ModelError, UnsupportedModelError
from forecheck.models.architectures import find_architecture
from forecheck.models.checkpoint import open_draft
from forecheck.models.heads.files import HeadFiles, head_kind

# How the names of transformers' classes for writing text end.
_WRITERS = ("ForCausalLM", "LMHeadModel", "ForMultimodalLM")


class LocalModel:
    """A model in the Hub's cache or in Ollama's store. `Engine` takes its `name`.

    `runs_as` is "native", "torch", "head" for a draft head, or None. It reads the files, which may take a second.
    """

    def __init__(self, name: str, store: str, size_bytes: int, place: str | ollama.OllamaModel) -> None:
        self.name, self.store, self.size_bytes, self._place = name, store, size_bytes, place

    def __repr__(self) -> str:
        return f"LocalModel({self.name!r})"

    @property
    def runs_as(self) -> str | None:
        return self._verdict[0]

    @property
    def note(self) -> str | None:
        """Why it does not run natively."""
        return self._verdict[1]

    @cached_property
    def _verdict(self) -> tuple[str | None, str | None]:
        try:
            found = open_draft(self._place)
            found.tensors()
            if isinstance(found, HeadFiles):
                return "head", None
            _ = found.architecture
        except ModelError as cause:
            # Only a folder can go to PyTorch.
            is_foreign = isinstance(cause, UnsupportedModelError) and Path(str(self._place)).is_dir()
            return "torch" if is_foreign else None, str(cause).replace(str(self._place), self.name)
        return "native", None


def local_models() -> list[LocalModel]:
    """In the order of their names. The Hub's cache holds other kinds of model too, which are left out."""
    models = [each for repository, folder in hub.cached_repositories().items() for each in _cached(repository, folder)]
    for stored in ollama.stored_models():
        size = 0
        with suppress(ModelError):
            size = stored.weights().stat().st_size
        models.append(LocalModel(str(stored), "ollama", size, stored))
    return sorted(models, key=lambda model: model.name.lower())


def _cached(repository: str, folder: Path) -> Iterator[LocalModel]:
    """Weights that several revisions share appear once, under the plainest name."""
    seen: set[frozenset[Path]] = set()
    with suppress(OSError, ValueError):
        named = {name: path.read_text() for name, path in sorted(hub.files_under(folder / "refs").items())}
        commits = {path.name: path.name for path in sorted(folder.glob("snapshots/*"))}
        for revision, commit in sorted((named | commits).items(), key=lambda pair: pair[0] != "main"):
            name = HubName(repository, None if revision == "main" else revision)
            for choice, place, weights in _in_snapshot(folder / "snapshots" / commit):
                if (content := frozenset(path.resolve() for path in weights)) not in seen:
                    seen.add(content)
                    size = sum(path.stat().st_size for path in content)
                    yield LocalModel(str(name._replace(choice=choice)), "hub", size, str(place))


def _in_snapshot(snapshot: Path) -> Iterator[tuple[str | None, Path, list[Path]]]:
    """Each model's `HubName.choice`, its path and its weights."""
    files = hub.files_under(snapshot)
    weights = [path for name, path in files.items() if name.startswith("model") and name.endswith(".safetensors")]
    if weights and _writes_text(snapshot):
        yield None, snapshot, weights
    for file in gguf_choice.model_files(files):
        yield file, files[file], [files[shard] for shard in gguf_choice.shards_of(file) if shard in files]


def _writes_text(folder: Path) -> bool:
    try:
        config = Source(str(folder)).json("config.json")
    except ModelError:
        return True  # The list then says what is wrong with it.
    classes = str(config.get("architectures"))
    is_multimodal = "text_config" in config and "ForConditionalGeneration" in classes
    return bool(find_architecture(config) or head_kind(config) or is_multimodal or any(map(classes.count, _WRITERS)))
