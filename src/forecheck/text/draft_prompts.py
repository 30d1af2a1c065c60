"""Encodes a prompt for a draft model whose tokenizer differs from the target's."""

import contextlib
from collections.abc import Mapping

from forecheck.errors import ForecheckError
from forecheck.text.infill import Infill
from forecheck.text.prompts import Prompt, PromptEncoder
from forecheck.text.structured.settings import StructureOptions
from forecheck.text.translation import Translator


class DraftPrompts:
    def __init__(self, encoder: PromptEncoder, translator: Translator) -> None:
        self._encoder, self._translator = encoder, translator

    def encode(self, prompt: Prompt, structure: StructureOptions, target_tokens: list[int]) -> list[int]:
        """Uses the draft's own chat template. If that refuses the prompt, re-encodes the text of `target_tokens`."""
        with contextlib.suppress(ForecheckError):
            if isinstance(prompt, str | Infill) or isinstance(prompt[0], Mapping):
                return self._encoder.prepare(prompt, structure)[0]
        with contextlib.suppress(ForecheckError):
            text = b"".join(map(self._translator.draft_bytes, target_tokens))
            return self._encoder.encode(text.decode(errors="ignore"))
        return []
