"""Speculative decoding for language models. The names below are the whole public interface."""

from forecheck.drafting.sources import Drafter
from forecheck.engine.engine import Engine
from forecheck.engine.options import Options
from forecheck.engine.results import Chunk, EngineInfo, Result, Stats
from forecheck.errors import ContextLengthError, ForecheckError, ModelError, OptionError, PromptError
from forecheck.sampling.logprobs import TokenLogprob

__all__ = [
    "Chunk",
    "ContextLengthError",
    "Drafter",
    "Engine",
    "EngineInfo",
    "ForecheckError",
    "ModelError",
    "OptionError",
    "Options",
    "PromptError",
    "Result",
    "Stats",
    "TokenLogprob",
]
