"""Reads Ollama's store, where a model is a manifest that lists a GGUF file and its settings. Nothing is written."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from forecheck.checkpoints.stored_sampling import StoredSampling, active_settings
from forecheck.errors import ModelError
from forecheck.files import read_text, read_verbatim

_HOST, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"
_NAME = re.compile(r"(?:(?:(?:https?://)?(\w[\w.:-]*)/)?(\w[\w-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_HOST_ALIASES = {"ollama.com": _HOST, "huggingface.co": "hf.co"}
# The user's own store, and that of the system service which Ollama's installer sets up on Linux.
_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
_OPTIONS = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")}
_OPTIONS |= {"repeat_penalty": "repetition_penalty", "repeat_last_n": "repetition_window"}
_OPTIONS |= {"num_predict": "max_tokens", "seed": "seed", "stop": "stop"}
# The one sampler that Ollama applies and Forecheck lacks, with the values that turn it off. Ollama has dropped
# Mirostat and `tfs_z`, and ignores them in the models that still store them.
_UNSUPPORTED = {"typical_p": (0, 1)}


@dataclass(frozen=True)
class ChatSettings:
    """The parts of a model that decide which prompt Ollama builds from a conversation."""

    go_template: str | None = None
    renderer: str = ""  # the name of code in Ollama that replaces any template
    parser: str = ""  # the name of code in Ollama that reads the answer
    family: str = ""
    drops_old_reasoning: bool = False  # whether a `<think>` block is cut from the text of earlier answers

    @property
    def marks_turns(self) -> bool:
        """Whether the Go template writes any text of its own, apart from a prompt for filling in the middle."""
        outside_infill = re.sub(r"(?s){{[- ]*if \.Suffix.*?{{[- ]*(else|end)[- ]*}}", "", self.go_template or "")
        return bool(re.sub(r"(?s){{.*?}}", "", outside_infill).strip())


@dataclass(frozen=True)
class OllamaModel:
    manifest: Path  # STORE/manifests/HOST/NAMESPACE/MODEL/TAG

    def __str__(self) -> str:
        """The model's name as `ollama list` shows it."""
        return "{}/{}/{}:{}".format(*self.manifest.parts[-4:]).removeprefix(f"{_HOST}/").removeprefix(f"{_NAMESPACE}/")

    def weights(self) -> Path:
        if "model" not in self._layers:
            raise ModelError(f"Ollama's {self} has no GGUF file. It may be a cloud model, or one for MLX.")
        return self._require(self._layers["model"])

    def sampling(self) -> StoredSampling:
        """The model's sampling parameters under the engine's names. Load parameters, such as `num_ctx`, are ignored."""
        stored = self._json("params", dict)
        options = {ours: stored[theirs] for theirs, ours in _OPTIONS.items() if stored.get(theirs) is not None}
        for name, unset in [("max_tokens", (0, -1, -2)), ("seed", (-1, -2, 2**32 - 1))]:
            if options.get(name) in unset:
                del options[name]
        return StoredSampling(options, active_settings(stored, _UNSUPPORTED))

    def messages(self) -> list[dict[str, str]]:
        """The model's system message, and any other messages that open each conversation."""
        system, stored = self._text("system"), self._json("messages", list)
        if not all(isinstance(each, dict) and isinstance(each.get("role"), str) for each in stored):
            raise self._damaged("one of its messages has no role")
        turns = [{"role": each["role"], "content": str(each.get("content") or "")} for each in stored]
        return [{"role": "system", "content": system}, *turns] if system else turns

    def chat_settings(self) -> ChatSettings:
        config = self._json("config", dict)
        renderer, parser, family = (str(config.get(key) or "") for key in ("renderer", "parser", "model_family"))
        if renderer == "gemma4":
            renderer += "-large" if _is_large_gemma4(str(self), str(config.get("model_type"))) else "-small"
        # Early versions called the template's layer "prompt".
        blobs = (self._layers[kind] for kind in ("template", "prompt") if kind in self._layers)
        template = next((read_verbatim(blob, ModelError) for blob in blobs), None)
        drops_old_reasoning = family == "qwen3" or self.manifest.parent.name == "deepseek-r1"
        return ChatSettings(template, renderer, parser, family, drops_old_reasoning)

    def draft(self) -> Path | None:
        """The GGUF file of the draft model or head that the Modelfile's `DRAFT` names."""
        return self._layers.get("draft")

    def adapters(self) -> list[Path]:
        """The GGUF files of the LoRA adapters that the Modelfile's `ADAPTER` lines name."""
        return [self._require(path) for kind, path in self._blobs if kind == "adapter"]

    def _require(self, blob: Path) -> Path:
        if not os.path.isfile(blob):  # noqa: PTH113 - Path's raises without permission.
            raise self._damaged(f"{blob} is missing")
        return blob

    @property
    def _layers(self) -> dict[str, Path]:
        return dict(self._blobs)

    @cached_property
    def _blobs(self) -> list[tuple[str, Path]]:
        """The manifest's "config" blob, and its layers with the last word of their media type, such as "model"."""
        try:
            manifest = json.loads(read_text(self.manifest, ModelError))
            digests = [(layer["mediaType"].rpartition(".")[2], layer["digest"]) for layer in manifest["layers"] or []]
            if config := (manifest.get("config") or {}).get("digest"):
                digests.append(("config", config))
            if not all(re.fullmatch("sha256[:-][0-9a-fA-F]{64}", digest) for _, digest in digests):
                raise ValueError
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise self._damaged(f"{self.manifest} is no manifest") from None
        return [(kind, self.manifest.parents[4] / "blobs" / digest.replace(":", "-")) for kind, digest in digests]

    def _text(self, kind: str) -> str:
        return read_text(self._layers[kind], ModelError) if kind in self._layers else ""

    def _json(self, kind: str, shape: type) -> Any:
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(self._text(kind) or "null") or shape(), shape):
                return value
        raise self._damaged(f"its {kind} cannot be read")

    def _damaged(self, reason: str) -> ModelError:
        return ModelError(f"Ollama's {self} is damaged: {reason}. Pull or create it again with Ollama.")


def _is_large_gemma4(name: str, parameters: str) -> bool:
    """Ollama tells the sizes apart by the model's name, or else by its count of parameters, such as "25.8B"."""
    if re.search("e[24]b", name.lower()):
        return False
    billions = re.fullmatch(r"(\d+(?:\.\d*)?)B", parameters.upper())
    return bool(re.search("(12|26|31)b", name.lower()) or (billions and float(billions[1]) >= 12))


def stored_models() -> Iterator[OllamaModel]:
    for store in [named] if (named := os.environ.get("OLLAMA_MODELS")) else _STORES:
        with suppress(OSError):
            paths = sorted(Path(os.path.expanduser(store)).absolute().glob("manifests/*/*/*/[!.]*"))  # noqa: PTH111
            yield from (OllamaModel(path) for path in paths if path.is_file())


def find(name: str, any_tag: bool = False) -> list[OllamaModel]:
    """The stored models with this name, ignoring letter case as Ollama does."""
    if not (found := _NAME.fullmatch(name.lower())):
        return []
    host, namespace, model, tag = found.groups()
    parts = (_HOST_ALIASES.get(host, host or _HOST), namespace or _NAMESPACE, model, tag or _TAG)
    wanted = parts[:3] if any_tag else parts

    def key(path: Path) -> tuple[str, ...]:
        host, *rest = map(str.lower, path.parts[-4:])
        return (_HOST_ALIASES.get(host, host), *rest)[: len(wanted)]

    return [each for each in stored_models() if key(each.manifest) == wanted]
