"""The errors that bad input raises. An engine stays usable after any of them."""


class ForecheckError(Exception):
    """The base of every error that Forecheck raises on purpose."""


class ModelError(ForecheckError):
    """A model is missing, damaged, unsupported, or too large for this machine."""


class UnsupportedModelError(ModelError):
    """The native backend lacks a model's architecture or one of its settings. PyTorch may have it."""


class OptionError(ForecheckError, ValueError):
    """An option has the wrong type or is out of range."""


class PromptError(ForecheckError, ValueError):
    """A prompt, or a file of prompts, cannot be used."""


class ContextLengthError(PromptError):
    """A prompt leaves no room in the context for an answer."""

    def __init__(self, prompt_tokens: int, context: int) -> None:
        super().__init__(prompt_tokens, context)
        self.prompt_tokens = prompt_tokens
        self.context = context

    def __str__(self) -> str:
        return (
            f"The prompt has {self.prompt_tokens} tokens, and the context holds {self.context}, the answer "
            "included. Shorten the prompt, or raise the context if the model allows."
        )
