"""A prompt as a draft with another tokenizer reads it."""

import contextlib
from collections.abc import Mapping

from forecheck.errors import ForecheckError
from forecheck.text.infill import Infill
from forecheck.text.prompts import Prompt, PromptEncoder
from forecheck.text.structured.settings import Structure
from forecheck.text.translation import Translator


class DraftPrompts:
    def __init__(self, encoder: PromptEncoder, translator: Translator) -> None:
        self._encoder, self._translator = encoder, translator

    def encode(self, prompt: Prompt, structure: Structure, target_tokens: list[int]) -> list[int]:
        """A conversation goes through the draft's own template. What that refuses is read as the target's text."""
        with contextlib.suppress(ForecheckError):
            if isinstance(prompt, str | Infill) or isinstance(prompt[0], Mapping):
                return self._encoder.prepare(prompt, structure)[0]
        with contextlib.suppress(ForecheckError):
            text = b"".join(map(self._translator.for_draft, target_tokens))
            return self._encoder.encode(text.decode(errors="ignore"))
        return []
