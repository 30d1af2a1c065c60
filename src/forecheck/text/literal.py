"""Keeps a special token's spelling as text when it comes from inside a chat message.

Before the template is rendered, each such spelling is swapped for a placeholder, so the spellings
left in the result are the template's own. Those are renamed to secret aliases, the placeholders
are swapped back, and a tokenizer that knows only the aliases encodes the whole in one piece.
"""

import re
import secrets
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer


class LiteralSpecials:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._specials = {i: token for i, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        self._ids = {token.content: i for i, token in self._specials.items()}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._spelling = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # Digits only, which survive a template's filters and a tokenizer's normaliser.
        self._placeholder, self._alias = (f"{secrets.randbits(128):040d}" for _ in range(2))

    def hide(self, value: Any) -> Any:
        """A copy of JSON-like `value` with placeholders in all its strings."""
        if isinstance(value, str):
            return self._rename(value, self._placeholder)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return value

    def encode(self, rendered: str) -> list[int]:
        """The ids of a template's output, with whatever was hidden as plain text."""
        if self._placeholder not in rendered:
            return list(self._tokenizer.encode(rendered, add_special_tokens=False).ids)
        text = re.sub(
            self._placeholder + r"(\d{8})",
            lambda found: self._specials[int(found[1])].content,
            self._rename(rendered, self._alias),
        )
        tokenizer, real_ids = self._alias_tokenizer
        return [real_ids.get(i, i) for i in tokenizer.encode(text, add_special_tokens=False).ids]

    def _rename(self, text: str, prefix: str) -> str:
        return self._spelling.sub(lambda found: f"{prefix}{self._ids[found[0]]:08d}", text)

    @cached_property
    def _alias_tokenizer(self) -> tuple[Tokenizer, dict[int | None, int]]:
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        aliases = {
            i: AddedToken(f"{self._alias}{i:08d}", lstrip=real.lstrip, rstrip=real.rstrip, normalized=real.normalized)
            for i, real in self._specials.items()
        }
        tokenizer.add_tokens(list(aliases.values()))
        return tokenizer, {tokenizer.token_to_id(alias.content): i for i, alias in aliases.items()}
