"""The errors that bad input raises. An engine stays usable after any of them."""


class ForecheckError(Exception):
    """The base of every error that Forecheck raises on purpose."""


class ModelError(ForecheckError):
    """A model is missing, damaged, unsupported, or too large for this machine."""


class UnsupportedModelError(ModelError):
    """The native backend lacks a model's architecture or one of its settings. PyTorch may have it."""


class CacheMemoryError(ModelError):
    """A pass found no memory. Freeing cached text may let it through."""


class OptionError(ForecheckError, ValueError):
    """An option has the wrong type or is out of range."""


class PromptError(ForecheckError, ValueError):
    """A prompt, or a file of prompts, cannot be used."""


class ContextLengthError(PromptError):
    """A prompt leaves no room in the context for an answer."""

    def __init__(self, message: str, prompt_tokens: int = 0, context: int = 0) -> None:
        super().__init__(message)
        self.prompt_tokens = prompt_tokens
        self.context = context
