"""The errors that bad input raises. An engine stays usable after any of them."""


class ForecheckError(Exception):
    """The base of every error that Forecheck raises on purpose. `param` names the argument at fault, if one is."""

    param: str | None = None

    def __init__(self, *args: object, param: str | None = None) -> None:
        super().__init__(*args)
        self.param = param or self.param


class ModelError(ForecheckError):
    """A model is missing, damaged, unsupported, or too large for this machine."""


class UnsupportedModelError(ModelError):
    """The native backend lacks a model's architecture or one of its settings. PyTorch may have it."""


class CacheMemoryError(ModelError, MemoryError):
    """A forward pass could not allocate KV cache memory. Evicting cached sequences may let it succeed."""


class OptionError(ForecheckError, ValueError):
    """An option has the wrong type or is out of range."""


class ContextLimitError(OptionError):
    """The context that was asked for is longer than the model's `limit`."""

    def __init__(self, message: str, limit: int = 0) -> None:
        super().__init__(message)
        self.limit = limit


class PromptError(ForecheckError, ValueError):
    """A prompt, or a file of prompts, cannot be used."""

    param = "prompt"


class ContextLengthError(PromptError):
    """A prompt leaves no room in the context for an answer."""

    def __init__(self, message: str, prompt_tokens: int = 0, context: int = 0, is_lower_bound: bool = False) -> None:
        super().__init__(message)
        self.prompt_tokens = prompt_tokens
        self.context = context
        self.is_lower_bound = is_lower_bound  # whether `prompt_tokens` counts only a part of the prompt
