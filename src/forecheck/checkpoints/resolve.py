"""Resolves a model name to a path, a Hub repository or an Ollama model. Local files are preferred to a download."""

import re

from forecheck.checkpoints import gguf_choice, hub, ollama
from forecheck.checkpoints.model_names import HubName, hub_name, is_gguf_name, is_local
from forecheck.checkpoints.ollama import OllamaModel
from forecheck.errors import ModelError

# A string is a local path. A resolved `HubName.choice` is None or a file's full name, never a tag.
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
    if not (cached := _in_cache(found)):
        if in_ollama := _in_ollama(name) or (_in_ollama(f"hf.co/{found}") if found.choice else None):
            return in_ollama
        # Any download moves main, also one that was interrupted or that fetched another file.
        commits = [] if asks_hub or found.revision else hub.earlier_commits(found.repository)
        return _on_hub(found, next(filter(None, (_in_cache(found._replace(revision=each)) for each in commits)), None))
    # The cache may have only the GGUF files of a repository that has safetensors too.
    is_sure = found.choice or cached == found or "gguf" in found.repository.lower()
    return cached if is_sure and not asks_hub else _on_hub(found, cached)


def _in_cache(name: HubName) -> HubName | None:
    files = [file for file in hub.cached_files(name) if name.has_file_name or not gguf_choice.is_head(file)]
    counts = {file: int(shard[1]) for file in files if (shard := re.search(r"-of-(\d+)\.safetensors$", file))}
    return _choose(name, [file for file in files if counts.get(file, 0) <= len(counts)])


def _on_hub(name: HubName, cached: HubName | None) -> HubName:
    """Resolves by the Hub's file listing. A `cached` match of another revision is used only if the listing fails."""
    try:
        listed = hub.list_files(name)
    except ModelError:
        if name.choice and not (cached or name.has_file_name):
            raise
        return cached or name  # A mirror may list nothing, and a download says best what is wrong.
    chosen, whole = _choose(name, listed), name._replace(choice=None)
    if not chosen and name.choice:
        remedy = gguf_choice.suggest_files(f"{whole}:", listed) or f"It has none, so try {whole}."
        raise ModelError(f"{whole} has no GGUF file {name.choice!r}. {remedy}")
    is_current = cached and cached.revision == name.revision and cached.choice in listed
    return cached if cached and is_current and chosen and chosen.choice else chosen or name


def _choose(name: HubName, files: list[str]) -> HubName | None:
    """A repository with no tag means its safetensors, if it has any."""
    if not name.choice and any(file.endswith(".safetensors") for file in files):
        return name
    return next((name._replace(choice=file) for file in gguf_choice.matching(files, name.choice)), None)


def _in_ollama(name: str) -> OllamaModel | None:
    if stored := ollama.find(name):
        return stored[0]
    # A name with no owner is Ollama's if it has a tag, or if the store has it under another and the Hub has none.
    others = [] if "/" in name else ollama.find(name, any_tag=True)
    if re.fullmatch(r"[\w.-]+:[\w.-]+", name) or (others and not hub.is_reachable(name)):
        has = f" It has {', '.join(map(str, others))}." if others else ""
        raise ModelError(
            f"There is no file {name!r}, and Ollama's store has no such model.{has} Run `ollama pull {name}`, "
            "set OLLAMA_MODELS to the store, or name a model on the Hub, as owner/repository:Q4_K_M."
        )
    return None
