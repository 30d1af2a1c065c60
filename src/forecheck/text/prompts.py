"""Turns any kind of prompt into token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from forecheck import checks
from forecheck.errors import PromptError
from forecheck.text.chat_template import ChatTemplate
from forecheck.text.literal import LiteralSpecials

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class PromptEncoder:
    def __init__(
        self, tokenizer: Tokenizer, template: str | None, named_tokens: Mapping[str, str], vocab_size: int
    ) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(template, named_tokens) if template else None
        self._literals = LiteralSpecials(tokenizer)
        self._vocab_size = vocab_size

    def encode(self, prompt: Prompt) -> list[int]:
        given: Any = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        if not isinstance(given, str | list | tuple):
            kind = type(prompt).__name__
            raise PromptError(f"A prompt is a string, a list of token ids or a list of messages, not {kind}.")
        if isinstance(given, str):
            tokens = self._encode_string(given) if given else []
        elif given and isinstance(given[0], Mapping):
            tokens = self._encode_chat(given)
        else:
            tokens = list(given)
        if not tokens:
            raise PromptError("The prompt is empty. Give the model some text to continue.")
        for index, token in enumerate(tokens):
            if not checks.is_integer(token) or not 0 <= token < self._vocab_size:
                raise PromptError(
                    f"Item {index} of the prompt is {token!r:.40}, "
                    f"but this model's token ids run from 0 to {self._vocab_size - 1}."
                )
        return [int(token) for token in tokens]

    def _encode_string(self, text: str) -> list[int]:
        """With the start token that the tokenizer adds, unless the text spells it already."""
        encoding = self._tokenizer.encode(require_unicode(text, "The prompt"))
        # An end token added after the text would close what the model is asked to continue.
        own = [i for i, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        if not own:
            return []
        added, tokens = encoding.ids[: own[0]], encoding.ids[own[0] : own[-1] + 1]
        return list(tokens if tokens[: len(added)] == added else added + tokens)

    def _encode_chat(self, messages: Sequence[object]) -> list[int]:
        if self._template is None:
            raise PromptError("This model has no chat template. Pass the prompt as a string.")
        checked = [_check_message(message, index) for index, message in enumerate(messages)]
        rendered = self._template.render(self._literals.hide(checked))
        return self._literals.encode(require_unicode(rendered, "A message"))


def require_unicode(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as cause:
        raise PromptError(f"{name} is not valid Unicode: it holds {text[cause.start]!a}. Use UTF-8.") from None
    return text


def _check_message(message: object, index: int) -> dict[str, Any]:
    """The message with its content as one string, so that no spelling can straddle two parts."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise PromptError(f'Message {index} needs the form {{"role": "user", "content": "..."}}.')
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        content = ""
    if isinstance(content, list | tuple):
        texts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        content = "".join(map(str, texts)) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str):
        raise PromptError(f'The "content" of message {index} must be a string or a list of text parts.')
    return {**message, "content": content}
