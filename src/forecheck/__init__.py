"""Speculative decoding for language models. The names below are the whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from forecheck.backends.streaming import StreamingInfo
    from forecheck.drafting.proposers.user import Drafter
    from forecheck.engine.description import ModelInfo
    from forecheck.engine.engine import Engine
    from forecheck.engine.local import LocalModel, local_model, local_models
    from forecheck.engine.options import Options
    from forecheck.engine.pooling.results import Embeddings, RankedDocument
    from forecheck.engine.pulling import PulledModel, pull
    from forecheck.engine.results import Chunk, EngineInfo, EngineStatus, Result, Stats, ToolCall
    from forecheck.errors import (
        ContextLengthError,
        ContextLimitError,
        ForecheckError,
        ModelError,
        OptionError,
        PromptError,
    )
    from forecheck.network import offline
    from forecheck.sampling.logprobs import TokenLogprob
    from forecheck.text.chat.ollama.go_template import render_go_template
    from forecheck.text.infill import Infill
    from forecheck.text.structured.parser import ToolCallPart

__all__ = [
    "Chunk",
    "ContextLengthError",
    "ContextLimitError",
    "Drafter",
    "Embeddings",
    "Engine",
    "EngineInfo",
    "EngineStatus",
    "ForecheckError",
    "Infill",
    "LocalModel",
    "ModelError",
    "ModelInfo",
    "OptionError",
    "Options",
    "PromptError",
    "PulledModel",
    "RankedDocument",
    "Result",
    "Stats",
    "StreamingInfo",
    "TokenLogprob",
    "ToolCall",
    "ToolCallPart",
    "local_model",
    "local_models",
    "offline",
    "pull",
    "render_go_template",
]

_HOMES = (
    "errors",
    "network",
    "drafting.proposers.user",
    "engine.results",
    "text.infill",
    "engine.engine",
    "engine.pulling",
    "engine.local",
    "text.chat.ollama.go_template",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Imports on first use, so that the command can take charge of Ctrl-C before the slow imports."""
        for home in _HOMES if name in __all__ else ():
            if hasattr(module := import_module(f"forecheck.{home}"), name):
                return getattr(module, name)
        raise AttributeError(f"module 'forecheck' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
