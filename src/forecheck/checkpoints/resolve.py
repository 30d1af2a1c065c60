"""Decides what a name means. Whatever is on this machine comes before a download."""

import re

from forecheck.checkpoints import gguf_choice, hub, ollama
from forecheck.checkpoints.names import HubName, hub_name, is_gguf_name, is_local
from forecheck.checkpoints.ollama import OllamaModel
from forecheck.errors import ModelError

# A path is a string. A Hub name has no choice, or else a file's whole name.
Resolved = str | HubName | OllamaModel


def resolve(given: str, asks_hub: bool = False) -> Resolved:
    """With `asks_hub`, a tag is looked up on the Hub even if the cache has a file for it."""
    if is_local(given):
        return given
    name = given.strip()
    if name.count("/") > 1 and (stored := ollama.find(name)):
        return stored[0]
    found = hub_name(name)
    if is_gguf_name(name) and not (found and found.choice):
        return given  # A file that is missing.
    if found is None:
        return _in_ollama(name) or given

    found = found._replace(repository=hub.cached_spelling(found.repository))
    files = [file for file in hub.cached_files(found) if found.names_file or not gguf_choice.is_head(file)]
    if not (cached := _choose(found, files)):
        return _in_ollama(name) or (_in_ollama(f"hf.co/{found}") if found.choice else None) or _on_hub(found, None)
    # The cache may have only the GGUF files of a repository that has safetensors too.
    is_sure = found.choice or cached == found or "gguf" in found.repository.lower()
    return cached if is_sure and not asks_hub else _on_hub(found, cached)


def _on_hub(name: HubName, cached: HubName | None) -> HubName:
    try:
        listed = hub.list_files(name)
    except ModelError:
        if name.choice and not (cached or name.names_file):
            raise
        return cached or name  # A mirror may list nothing, and a download says best what is wrong.
    chosen, whole = _choose(name, listed), name._replace(choice=None)
    if not chosen and name.choice:
        remedy = gguf_choice.advice(f"{whole}:", listed) or f"It has none, so try {whole}."
        raise ModelError(f"{whole} has no GGUF file {name.choice!r}. {remedy}")
    return cached if chosen and chosen.choice and cached and cached.choice in listed else chosen or name


def _choose(name: HubName, files: list[str]) -> HubName | None:
    """A repository with no tag means its safetensors, if it has any."""
    if not name.choice and any(file.endswith(".safetensors") for file in files):
        return name
    return next((name._replace(choice=file) for file in gguf_choice.matching(files, name.choice)), None)


def _in_ollama(name: str) -> OllamaModel | None:
    if stored := ollama.find(name):
        return stored[0]
    # A name with no owner is Ollama's if it has a tag, or if the store has it under another.
    others = [] if "/" in name else ollama.find(name, any_tag=True)
    if others or re.fullmatch(r"[\w.-]+:[\w.-]+", name):
        has = f" It has {', '.join(map(str, others))}." if others else ""
        raise ModelError(
            f"There is no file {name!r}, and Ollama's store has no such model.{has} Run `ollama pull {name}`, "
            "set OLLAMA_MODELS to the store, or name a model on the Hub, as owner/repository:Q4_K_M."
        )
    return None
