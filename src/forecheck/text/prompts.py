"""Turns any kind of prompt into token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from forecheck import checks
from forecheck.errors import OptionError, PromptError
from forecheck.text.chat_template import ChatTemplate
from forecheck.text.conversation import Conversations
from forecheck.text.encoding import encode, too_long
from forecheck.text.literal import LiteralSpecials
from forecheck.text.messages import Message, check_message
from forecheck.text.structured.markup import END_THINK, THINK, Dialect, Thinking
from forecheck.text.structured.settings import Structure

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class PromptEncoder:
    def __init__(
        self, tokenizer: Tokenizer, template: str | None, named_tokens: Mapping[str, str], vocab_size: int
    ) -> None:
        self._tokenizer = tokenizer
        self._conversations = Conversations(ChatTemplate(template, named_tokens)) if template else None
        self._can_think = "think>" in (template or "") or tokenizer.token_to_id(THINK) is not None
        self._literals = LiteralSpecials(tokenizer)
        self._vocab_size = vocab_size

    def encode(self, prompt: Prompt) -> list[int]:
        return self.prepare(prompt, Structure())[0]

    def prepare(self, prompt: Prompt, structure: Structure, context: int | None = None) -> tuple[list[int], Dialect]:
        """The prompt's ids, and the markup that its answer may have. It must leave room in `context`, if given."""
        given: Any = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        if not isinstance(given, str | list | tuple):
            kind = type(prompt).__name__
            raise PromptError(f"A prompt is a string, a list of token ids or a list of messages, not {kind}.")
        tokens: Sequence[object]
        if isinstance(given, str):
            tokens, dialect = self._encode_string(given, context) if given else [], _plain_dialect(structure)
        elif given and isinstance(given[0], Mapping):
            tokens, dialect = self._encode_chat(given, structure, context)
        else:
            tokens, dialect = given, _plain_dialect(structure)
        if not tokens:
            raise PromptError("The prompt is empty. Give the model some text to continue.")
        if context is not None and len(tokens) >= context:
            raise too_long(len(tokens), context)
        return self._checked(tokens), dialect

    def _checked(self, tokens: Sequence[Any]) -> list[int]:
        # A loop in Python would keep the GIL from the passes for most of its time.
        if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) < self._vocab_size:
            return list(tokens)
        for index, token in enumerate(tokens):
            if not checks.is_integer(token) or not 0 <= token < self._vocab_size:
                raise PromptError(
                    f"Item {index} of the prompt is {token!r:.40}, "
                    f"but this model's token ids run from 0 to {self._vocab_size - 1}."
                )
        return [int(token) for token in tokens]

    def _encode_string(self, text: str, context: int | None) -> list[int]:
        """With the start token that the tokenizer adds, unless the text spells it already."""
        encoding = encode(self._tokenizer, require_unicode(text, "The prompt"), context, add_special_tokens=True)
        # An end token added after the text would close what the model is asked to continue.
        own = [i for i, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        if not own:
            return []
        added, tokens = encoding.ids[: own[0]], encoding.ids[own[0] : own[-1] + 1]
        return list(tokens if tokens[: len(added)] == added else added + tokens)

    def _encode_chat(
        self, messages: Sequence[object], structure: Structure, context: int | None
    ) -> tuple[list[int], Dialect]:
        if self._conversations is None:
            raise PromptError("This model has no chat template. Pass the prompt as a string.")
        if context is not None and len(messages) >= context:  # Rendering so many would take seconds.
            raise too_long(len(messages), context, is_lower_bound=True)
        hidden = [self._hide(check_message(message, index)) for index, message in enumerate(messages)]
        tools, options = self._literals.hide([structure.tools, structure.template_options])
        rendered = require_unicode(self._conversations.render(hidden, tools, options), "A message")
        thinking = self._thinking(rendered.rstrip())
        dialect = Dialect(thinking, self._conversations.call_format) if structure.functions else Dialect(thinking)
        return self._literals.encode(rendered, context), dialect

    def _hide(self, message: Message) -> Message:
        """A system message may teach the tags, and a template looks for them in the assistant's earlier text."""
        keeps_tags = message["role"] in ("system", "developer", "assistant")
        hidden: Message = self._literals.hide(message | {"content": ""} if keeps_tags else message)
        if keeps_tags:
            hidden["content"] = self._literals.hide_declared(message["content"])
        return hidden

    def _thinking(self, rendered: str) -> Thinking:
        if not self._can_think:
            return "unexpected"
        return "open" if rendered.endswith(THINK) else "never" if rendered.endswith(END_THINK) else "optional"


def _plain_dialect(structure: Structure) -> Dialect:
    """For a prompt that is no conversation."""
    if structure.template_options:
        message = "template_options are for the chat template. Pass the prompt as a list of messages."
        raise OptionError(message, param="template_options")
    if structure.functions and not structure.must_call:
        message = "tools need a list of messages as the prompt, unless tool_choice requires a call."
        raise OptionError(message, param="tools")
    return Dialect()


def require_unicode(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as cause:
        raise PromptError(f"{name} is not valid Unicode: it holds {text[cause.start]!a}. Use UTF-8.") from None
    return text
