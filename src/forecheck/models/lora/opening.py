"""Opens an adapter for a base model, and checks what can be checked without the base's weights."""

import logging
import re
from collections.abc import Sequence

from tokenizers import Tokenizer

from forecheck.checkpoints import tokenizer_files
from forecheck.checkpoints.gguf.source import GgufSource
from forecheck.checkpoints.lora import peft
from forecheck.checkpoints.lora.adapter import Adapter
from forecheck.checkpoints.model_names import HubName, hub_name, is_local
from forecheck.checkpoints.ollama import OllamaModel
from forecheck.checkpoints.resolve import resolve
from forecheck.checkpoints.source import Source, is_gguf_model
from forecheck.errors import ModelError
from forecheck.models.architecture import Architecture
from forecheck.models.layers import Attention

# The endings with which a repository's name marks a copy of a model in another format.
_FORMAT_SUFFIX = re.compile(r"((-unsloth)?-bnb-\dbit|-gguf|-bf16|-hf)$")

_log = logging.getLogger("forecheck")


def open_adapter(name: str | HubName, scale: float, architecture: Architecture) -> Adapter:
    if isinstance(found := resolve(name) if isinstance(name, str) else name, OllamaModel):
        raise ModelError(f"{found} is a model in Ollama's store, and no adapter. Name it as the model.")
    if not is_gguf_model(found):
        return peft.read_adapter(peft.PeftSource(found), scale, architecture.restate_adapter)
    from forecheck.checkpoints.lora import gguf_file  # Late, to spare importing `gguf`.

    head_dim = next((mixer.head_dim for mixer, _ in architecture.layers if isinstance(mixer, Attention)), 0)
    return gguf_file.read_adapter(GgufSource(found), scale, architecture.gguf, head_dim)


def warn_of_another_base(adapter: Adapter, model: str) -> None:
    """Fine-tunes of one model have the same shapes, so only their names on the Hub can tell them apart."""
    trained_on = adapter.source.base_name if isinstance(adapter.source, peft.PeftSource) else None
    names = [hub_name(name) if "/" in name and "://" not in name else None for name in (trained_on or "", model)]
    if all(names) and not is_local(model):
        theirs, ours = (_FORMAT_SUFFIX.sub("", each.repository.lower().rpartition("/")[2]) for each in names if each)
        if not (theirs.endswith(ours) or ours.endswith(theirs)):
            _log.warning("%s was trained on %s, and may not suit %s.", adapter.name, trained_on, model)


def refuse_conflicts(adapters: Sequence[Adapter]) -> None:
    """Updates add up, but two adapters cannot both replace one tensor."""
    owners: dict[str, Adapter] = {}
    for adapter in adapters:
        for tensor in adapter.replacements:
            if (other := owners.setdefault(tensor.name, adapter)) is not adapter:
                raise ModelError(f"Both {other.name} and {adapter.name} replace {tensor.name}. Use one of them.")


def choose_tokenizer(source: Source, base: Tokenizer, vocab_size: int) -> Tokenizer:
    """The base's tokenizer, unless the adapter's has added or renamed tokens."""
    if not (source.folder / "tokenizer.json").is_file():
        for spelling, token in source.json(peft.ADDED_TOKENS).items():
            if base.token_to_id(spelling) != token:
                raise ModelError(
                    f"{source.name} adds the token {spelling!r:.40}, but has no tokenizer.json. "
                    "Load its tokenizer with transformers, and save it there again."
                )
        return base
    tokenizer = tokenizer_files.read_tokenizer(source)
    vocabulary = tokenizer.get_vocab()
    changed = vocabulary.items() - base.get_vocab().items()
    if 2 * len(changed) > len(vocabulary):
        raise ModelError(f"{source.name} is an adapter for another model: its tokenizer is not this model's.")
    for spelling, token in sorted(changed):
        if token >= vocab_size:
            raise ModelError(
                f"{source.name} adds the token {spelling!r:.40}, but has no embedding for it. "
                "Save it with PEFT's save_embedding_layers=True, or remove its tokenizer.json if the token is padding."
            )
    return tokenizer if changed else base
