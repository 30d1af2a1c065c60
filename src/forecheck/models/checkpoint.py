"""Everything that the engine needs to know of a model, whatever files it came from."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import tokenizers

from forecheck import checks
from forecheck.checkpoints import ollama
from forecheck.checkpoints.generation_config import generation_sampling
from forecheck.checkpoints.gguf.sampling import gguf_sampling
from forecheck.checkpoints.gguf.settings import GgufSettings, infill_end_tokens
from forecheck.checkpoints.gguf.source import GgufSource
from forecheck.checkpoints.infill_tokens import file_end_tokens
from forecheck.checkpoints.model_names import HubName
from forecheck.checkpoints.resolve import Resolved, resolve
from forecheck.checkpoints.safetensors import MISMATCH_REMEDY, read_weights
from forecheck.checkpoints.source import PROCESSOR_TEMPLATE, TOOL_TEMPLATE, Source, damaged, is_gguf_model
from forecheck.checkpoints.tensors import Tensors
from forecheck.errors import ModelError, UnsupportedModelError
from forecheck.files import read_text
from forecheck.models.architecture import Architecture
from forecheck.models.architectures import find_architecture, find_gguf_architecture, parse_config
from forecheck.models.heads import files
from forecheck.models.heads.files import HeadFiles
from forecheck.models.rope import EXTENDS_CONTEXT
from forecheck.models.tensor_check import check_tensors


@dataclass(frozen=True)
class Checkpoint:
    name: str
    path: Path  # its folder, or its GGUF file
    raw_config: Mapping[str, Any]  # config.json, or GGUF metadata in the same terms
    gguf_format: str | None  # such as "q4_k_m", for a GGUF file
    tokenizer: tokenizers.Tokenizer
    chat_template: str | None
    named_tokens: dict[str, str]  # the text of "bos_token", "eos_token" and the like
    end_tokens: frozenset[int]
    sampling_defaults: dict[str, Any]
    tensors: Callable[[], Tensors]  # downloads the weights if need be, so call it after every cheaper check
    unsupported_sampling: Mapping[str, Any] = field(default_factory=dict)  # stored keys that Forecheck cannot apply
    tool_template: str | None = None  # replaces `chat_template` for requests with tools
    opening_messages: Sequence[Mapping[str, str]] = ()  # put before every chat, such as a system message
    ollama_chat: ollama.ChatSettings | None = None  # may name a template that applies in place of `chat_template`
    bundled_draft: Path | None = None  # the draft that the model's publisher ships with it
    needs_download: Callable[[], bool] = lambda: False  # whether calling `tensors` would start a download
    # Returns a function that opens the checkpoint's built-in MTP head, or None. May download the weights.
    builtin_head: Callable[[], Callable[[], HeadFiles] | None] = lambda: None
    # Lists the GGUF files of the model's Hub repository, but only if the model has just been downloaded.
    fetchable_neighbours: Callable[[], list[str]] = list

    @property
    def has_chat_template(self) -> bool:
        settings = self.ollama_chat or ollama.ChatSettings()
        return bool(self.chat_template or settings.renderer) or settings.go_template is not None

    @property
    def is_chat_model(self) -> bool:
        """Whether a template marks turns. Ollama gives base models one that only passes the prompt on."""
        settings = self.ollama_chat or ollama.ChatSettings()
        return bool(self.chat_template or settings.renderer) or settings.marks_turns

    def with_chat_template(self, source: str) -> "Checkpoint":
        """A copy with the user's template in place of all of the model's own."""
        return replace(self, chat_template=source, tool_template=None, ollama_chat=None)

    @cached_property
    def architecture(self) -> Architecture:
        """Raises UnsupportedModelError for a valid model that only another backend could run."""
        try:
            return parse_config(self.raw_config, self.name)
        except UnsupportedModelError as cause:
            if self.gguf_format is None:
                raise
            raise ModelError(str(cause)) from None

    def for_context(self, context: int | None) -> "Checkpoint":
        """The checkpoint to run at this context. LongRoPE reaches past its original one only with other factors."""
        with suppress(ModelError):  # The choice of a backend reports what is wrong with the config.
            if checks.is_integer(context) and context > self.architecture.context:
                return replace(self, raw_config={**self.raw_config, EXTENDS_CONTEXT: True})
        return self


def open_checkpoint(name: Resolved) -> Checkpoint:
    if isinstance(found := open_draft(name), HeadFiles):
        raise ModelError(f"{name} is a draft head, which cannot write by itself. Name it as the draft of its model.")
    return found


def open_draft(name: Resolved) -> Checkpoint | HeadFiles:
    found = resolve(name) if isinstance(name, str) else name
    if not isinstance(found, ollama.OllamaModel):
        return open_gguf(GgufSource(found)) if is_gguf_model(found) else _open_folder(found)
    if isinstance(opened := _read_gguf(GgufSource(found), found), HeadFiles):
        return opened
    return replace(
        opened, ollama_chat=found.chat_settings(), opening_messages=found.messages(), bundled_draft=found.draft()
    )


def open_gguf(source: GgufSource) -> Checkpoint | HeadFiles:
    """A model on the Hub is opened from its headers alone, and is downloaded when its tensors are asked for."""
    opened = _read_gguf(source)
    if not source.needs_download:
        return opened

    @cache
    def downloaded() -> tuple[Tensors, Callable[[], HeadFiles] | None]:
        source.download(_unloaded_bytes(opened) if isinstance(opened, Checkpoint) else 0)
        local = _read_gguf(source)
        return local.tensors(), local.builtin_head() if isinstance(local, Checkpoint) else None

    if isinstance(opened, HeadFiles):
        return replace(opened, tensors=lambda: downloaded()[0])
    check_tensors(opened.architecture, opened.tensors())
    return replace(
        opened,
        path=source.path,
        tensors=lambda: downloaded()[0],
        builtin_head=lambda: downloaded()[1],
        needs_download=lambda: source.needs_download,
    )


def _unloaded_bytes(model: Checkpoint) -> int:
    return sum(each.rows * each.row_bytes for each in model.tensors() if model.architecture.stays_on_disk(each.name))


def _read_gguf(source: GgufSource, ollama_model: ollama.OllamaModel | None = None) -> Checkpoint | HeadFiles:
    # Imported late, because these modules import the `gguf` package, which safetensors models do not need.
    from forecheck.checkpoints.gguf import fused_qkv, shards, tensors, vocabulary

    name, header = source.name, shards.first_shard(source)
    if kind := files.GGUF_KINDS.get(str(header.metadata.values.get("general.architecture"))):
        return files.head_in_gguf(name, kind, header.metadata, shards.stored_tensors(source, header))
    # The first shard is enough to refuse most models, so the others are read last.
    architecture = find_gguf_architecture(header.metadata)
    layout, metadata = architecture.gguf, architecture.restate_gguf(header.metadata)
    vocab = vocabulary.Vocabulary(metadata)
    tokenizer = vocab.tokenizer()
    stored = shards.stored_tensors(source, header)
    stored = {key: each for key, each in stored.items() if not key.startswith(layout.skipped_prefixes)}
    stored = fused_qkv.split_qkv(stored, layout)
    has_mtp = architecture.ships_with_mtp and any(key.endswith(".nextn.eh_proj.weight") for key in stored)
    open_head = partial(files.head_in_gguf, name, files.mtp_kind(architecture), metadata, stored)
    if has_mtp and not any(key.startswith("blk.0.") for key in stored):
        return open_head()
    keys = GgufSettings(metadata, metadata.get("general.architecture", str), stored)
    raw_config: dict[str, Any] = {"vocab_size": vocab.size, "tie_word_embeddings": "output.weight" not in stored}
    raw_config |= architecture.from_gguf(keys)
    keys.refuse_unread()
    head_dim = raw_config.get("head_dim", 0)
    raw_config["rope_divisors"] = tensors.rope_divisors(stored, raw_config.get("global_head_dim", head_dim))
    # Blocks past the model's own layers belong to its MTP head.
    extra = tuple(f"blk.{index}." for index in range(raw_config.get("num_hidden_layers", keys.layers), keys.layers))
    stored = {key: each for key, each in stored.items() if not (key.startswith(extra) or key in keys.settings_tensors)}
    weights = tensors.translate(name, layout, stored, head_dim)
    sampling = gguf_sampling(metadata, ollama_model)
    return Checkpoint(
        name=name,
        path=metadata.path,
        raw_config=raw_config,
        gguf_format=tensors.format_label(metadata, stored),
        tokenizer=tokenizer,
        chat_template=vocab.chat_template,
        tool_template=metadata.get("tokenizer.chat_template.tool_use", str, "") or None,
        named_tokens=vocab.named_tokens,
        end_tokens=vocab.end_tokens | file_end_tokens(tokenizer) | infill_end_tokens(metadata, vocab.size),
        sampling_defaults=sampling.defaults,
        unsupported_sampling=sampling.unsupported,
        tensors=lambda: weights,
        builtin_head=lambda: open_head if has_mtp else None,
        fetchable_neighbours=source.fetchable_neighbours,
    )


def _open_folder(name: str | HubName) -> Checkpoint | HeadFiles:
    source = Source(name, needs_tokenizer=lambda config: not files.head_kind(config))
    source.require("config.json")
    raw_config, generation = source.json("config.json"), source.json("generation_config.json")
    if kind := files.head_kind(raw_config):
        return files.head_in_folder(source, kind, raw_config)
    architecture = find_architecture(raw_config)
    tokenizer, settings = _read_tokenizer(source), source.json("tokenizer_config.json")
    if not settings.get("chat_template"):
        settings["chat_template"] = source.json(PROCESSOR_TEMPLATE).get("chat_template")
    named_tokens = _named_tokens(source.json("special_tokens_map.json")) | _named_tokens(settings)

    # Chat models often name their end-of-turn token in only one of the three places.
    end_tokens = [tokenizer.token_to_id(named_tokens["eos_token"])] if "eos_token" in named_tokens else []
    for section in (raw_config, raw_config.get("text_config"), generation):
        listed = section.get("eos_token_id") if isinstance(section, dict) else None
        end_tokens += listed if isinstance(listed, list) else [listed]

    end_ids = file_end_tokens(tokenizer).union(filter(checks.is_integer, end_tokens))
    sampling = generation_sampling(generation, end_ids)
    return Checkpoint(
        name=source.name,
        path=source.folder,
        raw_config=raw_config,
        gguf_format=None,
        tokenizer=tokenizer,
        chat_template=_chat_template(source.folder / "chat_template.jinja", settings, "default"),
        tool_template=_chat_template(source.folder / TOOL_TEMPLATE, settings, "tool_use"),
        named_tokens=named_tokens,
        end_tokens=end_ids,
        sampling_defaults=sampling.defaults,
        unsupported_sampling=sampling.unsupported,
        tensors=lambda: _read_tensors(source, architecture),
        needs_download=source.needs_download,
        builtin_head=lambda: (
            files.mtp_in_folder(source, files.mtp_kind(architecture), raw_config)
            if architecture and architecture.ships_with_mtp
            else None
        ),
    )


def _read_tensors(source: Source, architecture: type[Architecture] | None) -> Tensors:
    stored = read_weights(source)
    named = architecture.restate_safetensors(stored) if architecture else stored
    return Tensors(source.name, named, MISMATCH_REMEDY)


def _read_tokenizer(source: Source) -> tokenizers.Tokenizer:
    path = source.require("tokenizer.json")
    text = read_text(path, ModelError)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as cause:  # The library raises nothing narrower.
        source.json(path.name)  # Raises a more exact error for a JSON syntax mistake or a truncated file.
        raise damaged(path, cause) from None
    # Some files keep truncation or padding from training, which would silently change a prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    spellings = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token")
    }
    return {key: spelling for key, spelling in spellings.items() if isinstance(spelling, str)}


def _chat_template(path: Path, settings: dict[str, Any], name: str) -> str | None:
    if path.is_file():
        return read_text(path, ModelError)
    given = settings.get("chat_template")
    entries = given if isinstance(given, list) else [{"name": "default", "template": given}]
    named = (entry.get("template") for entry in entries if isinstance(entry, dict) and entry.get("name") == name)
    return template if isinstance(template := next(named, None), str) and template else None
