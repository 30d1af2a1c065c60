"""Recognises a draft head's files, as opposed to a whole model's, and reads them."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from forecheck.checkpoints.gguf.metadata import Metadata
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.checkpoints.safetensors import MISMATCH_REMEDY, read_weights
from forecheck.checkpoints.source import Source
from forecheck.checkpoints.tensor_names import MTP_PREFIX
from forecheck.checkpoints.tensors import Tensor, Tensors
from forecheck.errors import ModelError, UnsupportedModelError
from forecheck.models.architecture import Architecture
from forecheck.models.architectures import reporting_bad_config
from forecheck.models.architectures.qwen4_exp import Qwen4Exp
from forecheck.models.config import Config
from forecheck.models.heads.assistant import Assistant
from forecheck.models.heads.dflash import DFlash
from forecheck.models.heads.eagle3 import Eagle3
from forecheck.models.heads.head import Head
from forecheck.models.heads.mtp import Mtp
from forecheck.models.heads.qwen4_exp_mtp import Qwen4ExpMtp

if TYPE_CHECKING:  # The module imports the `gguf` package, which safetensors models do not need.
    from forecheck.checkpoints.gguf.header import StoredTensor

HeadClass = type[Assistant | DFlash | Eagle3 | Mtp]

GGUF_KINDS: dict[str, HeadClass] = {kind.gguf.architecture: kind for kind in (Assistant, DFlash, Eagle3)}
# The config sections in which the various training libraries nest a head's settings.
_SECTIONS = ("text_config", "transformer_layer_config", "dflash_config", "eagle_config")


@dataclass(frozen=True)
class HeadFiles:
    name: str
    kind: HeadClass
    raw_config: Mapping[str, Any]
    gguf_format: str | None
    tensors: Callable[[], Tensors]  # downloads the weights if need be
    needs_download: Callable[[], bool] = lambda: False

    def configure_for(self, target: Architecture) -> Head:
        """Builds the head for `target`. Raises ModelError if the head was made for another model."""
        config = Config(self.raw_config, self.name)
        with reporting_bad_config(self.name):
            for section in list(map(config.section, _SECTIONS)):
                config |= section.values
            try:
                return self.kind(config, target)
            except UnsupportedModelError as cause:  # No other backend runs heads.
                raise ModelError(str(cause)) from None


def head_kind(config: Mapping[str, Any]) -> HeadClass | None:
    """The kind of head that a config.json describes, or None. Most heads' `model_type` is only that of their layers."""
    names = " ".join(str(config.get(key)) for key in ("architectures", "model_type", "speculators_model_type")).lower()
    if re.search("gemma4_(unified_)?assistant", names):
        return Assistant
    if re.search("dflash|dspark", names) or "dflash_config" in config:
        return DFlash
    return Eagle3 if "eagle3" in names or "draft_vocab_size" in config else None


def mtp_kind(architecture: type[Architecture]) -> type[Mtp]:
    """The kind of MTP head that an architecture ships with."""
    return Qwen4ExpMtp if architecture is Qwen4Exp else Mtp


def head_in_folder(source: Source, kind: HeadClass, config: Mapping[str, Any]) -> HeadFiles:
    name = source.name
    return HeadFiles(name, kind, config, None, lambda: _head_tensors(name, read_weights(source)), source.needs_download)


def mtp_in_folder(source: Source, kind: type[Mtp], config: Mapping[str, Any]) -> Callable[[], HeadFiles] | None:
    """A function that opens the MTP head inside a model's safetensors, or None if they hold none."""
    stored = [tensor for tensor in read_weights(source) if MTP_PREFIX.match(tensor.name)]
    own = [replace(tensor, name=MTP_PREFIX.sub("", tensor.name)) for tensor in stored]
    head = HeadFiles(source.name, kind, config, None, lambda: _head_tensors(source.name, own))
    return (lambda: head) if own else None


def head_in_gguf(name: str, kind: HeadClass, metadata: Metadata, stored: Mapping[str, "StoredTensor"]) -> HeadFiles:
    from forecheck.checkpoints.gguf import tensors

    keys = GgufSettings(metadata, metadata.get("general.architecture", str), stored, is_full_model=False)
    config = {"vocab_size": len(metadata.strings("tokenizer.ggml.tokens"))} | kind.from_gguf(keys)
    keys.refuse_unread()
    head_dim, layout = config["head_dim"], kind.gguf_layout(config)
    config["rope_divisors"] = tensors.rope_divisors(stored, config.get("global_head_dim", head_dim))
    if "d2t" in stored:
        config["draft_vocab_size"] = stored["d2t"].shape[0]
    own = {key: each for key, each in stored.items() if not key.startswith(layout.skipped_prefixes)}
    if issubclass(kind, Mtp):
        block = f"blk.{config['num_hidden_layers']}."
        own = {
            key: each._replace(name=key.replace(block, "blk.0.")) for key, each in own.items() if key.startswith(block)
        }
    weights = tensors.translate(name, layout, own, head_dim)
    return HeadFiles(name, kind, config, tensors.format_label(metadata, stored), lambda: weights)


def _head_tensors(model: str, stored: Iterable[Tensor]) -> Tensors:
    """Gives a head's tensors a model's names, and drops the parts of the target that `speculators` saves with them."""
    tensors = []
    for tensor in stored:
        name = re.sub(r"^midlayer\.", "layers.0.", tensor.name.removeprefix("model."))
        if not name.startswith("verifier_"):
            tensors.append(replace(tensor, name=name if name.startswith("lm_head.") else f"model.{name}"))
    return Tensors(model, tensors, MISMATCH_REMEDY)
