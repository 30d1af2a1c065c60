"""Finds the tokens with which a chat template closes a message."""

import contextlib

from tokenizers import Tokenizer

from forecheck.errors import ForecheckError
from forecheck.text.prompts import PromptEncoder

_ROLES = ("system", "user", "assistant", "user")


def closing_tokens(tokenizer: Tokenizer, encoder: PromptEncoder) -> set[int]:
    """The first special token after the text of each kind of message.

    Most templates use an EOS token. Mistral's `[/INST]` and gpt-oss's `<|end|>` are not, so they are found by trial.
    """
    specials = {token for token, added in tokenizer.get_added_tokens_decoder().items() if added.special}

    def encode(changed: int | None) -> list[int]:
        return encoder.encode([{"role": role, "content": "ab"[i == changed]} for i, role in enumerate(_ROLES)])

    found: set[int] = set()
    with contextlib.suppress(ForecheckError):  # A model may have no template, or a broken one.
        unchanged = encode(None)
        for index in range(len(_ROLES)):
            pairs = enumerate(zip(unchanged, encode(index), strict=False))
            text_start = next((position for position, (first, second) in pairs if first != second), len(unchanged))
            found.update([token for token in unchanged[text_start:] if token in specials][:1])
    return found
