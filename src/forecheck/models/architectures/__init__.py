"""The registry of architectures, each of which has a module in this package."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from forecheck.errors import ModelError, OptionError, UnsupportedModelError
from forecheck.models.architecture import Architecture
from forecheck.models.architectures import (
    gemma3,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    granite_moe,
    lfm2,
    llama,
    mistral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from forecheck.models.config import FIXED_SETTINGS, Config

_Architecture = TypeVar("_Architecture", bound=Architecture)

ARCHITECTURES: tuple[type[Architecture], ...] = (
    llama.Llama,
    mistral.Mistral,
    qwen2.Qwen2,
    qwen3.Qwen3,
    qwen3_moe.Qwen3Moe,
    qwen3_5.Qwen35,
    qwen3_5.Qwen35Moe,
    gemma3.Gemma3,
    gemma4.Gemma4,
    gemma4.Gemma4Unified,
    smollm3.SmolLM3,
    granite.Granite,
    granite_moe.GraniteMoe,
    gpt_oss.GptOss,
    lfm2.Lfm2,
    gpt2.GPT2,
)


def find_architecture(raw: Mapping[str, Any]) -> type[Architecture] | None:
    """The architecture that a config.json names, or None. A multimodal config must have a `text_config`."""
    kind, has_text = raw.get("model_type"), isinstance(raw.get("text_config"), dict)
    found = (each for each in ARCHITECTURES if kind == each.model_type or (has_text and kind == each.multimodal_type))
    return next(found, None) if isinstance(kind, str) else None


def parse_config(raw: Mapping[str, Any], name: str) -> Architecture:
    if (architecture := find_architecture(raw)) is None:
        known = ", ".join(each.model_type for each in ARCHITECTURES)
        raise UnsupportedModelError(
            f"{name} has the architecture {raw.get('model_type')!r:.60}, and the native backend has {known}."
        )
    text = {} if raw["model_type"] == architecture.model_type else raw["text_config"]
    with reporting_bad_config(name):
        return configure(architecture, {**raw, **text}, name)


def configure(architecture: type[_Architecture], values: Mapping[str, Any], name: str) -> _Architecture:
    config = Config({**architecture.defaults, **values}, name)
    config.require({key: values for key, values in FIXED_SETTINGS.items() if key not in architecture.implements})
    return architecture(config)


@contextmanager
def reporting_bad_config(name: str) -> Iterator[None]:
    try:
        yield
    except OptionError as cause:
        raise ModelError(f"The configuration of {name} is corrupt: {cause}") from None
