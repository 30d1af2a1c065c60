"""What the rest of `chat/` needs of a chat template, in whatever language it is written."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from forecheck.errors import PromptError


class ChatTemplate(ABC):
    source: str
    # Whether the tokenizer's start token goes before the output. Otherwise the template writes it, if it wants one.
    needs_start_token = False
    # Whether the output always ends where the model is to write, whatever `add_generation_prompt` says.
    always_prompts = False

    @abstractmethod
    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[object],
        options: Mapping[str, Any],
        add_generation_prompt: bool = True,
    ) -> str:
        """Renders the conversation. `add_generation_prompt` appends the header of the assistant's answer.

        Raises PromptError if the template refuses these messages, and ModelError if it cannot be used at all.
        """

    @property
    def can_infill(self) -> bool:
        return False

    def render_infill(self, prefix: str, suffix: str) -> str:
        """Renders a prompt for filling in the middle. Only for a template that `can_infill`."""
        raise NotImplementedError


def refusal(cause: Exception) -> PromptError:
    return PromptError(f"The model's chat template refuses these messages: {cause}")
