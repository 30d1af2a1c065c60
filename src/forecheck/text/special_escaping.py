"""Keeps a special token's spelling as text when it comes from inside a chat message.

Before the template is rendered, each such spelling is swapped for a placeholder, so the spellings
left in the result are the template's own. Those are renamed to secret aliases, the placeholders
are swapped back, and a tokenizer that knows only the aliases encodes the whole in one piece.

Some tokenizers have tags such as `<tool_call>` as added tokens without marking them special. A message could forge
a call with those just as well, so they are escaped too.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from itertools import groupby
from os.path import commonprefix
from typing import Any

from tokenizers import AddedToken, Tokenizer

from forecheck.text.encoding import encode


class SpecialTokenEscaper:
    def __init__(self, tokenizer: Tokenizer, tags: Collection[str]) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._specials = {i: token for i, token in added.items() if token.special or token.content in tags}
        self._ids = {token.content: i for i, token in self._specials.items()}
        self._tag_pattern = _any_of(self._ids)
        self._special_pattern = _any_of(token.content for token in added.values() if token.special)
        # Both secrets have only digits, which survive a template's filters and a tokenizer's normaliser.
        self._placeholder, self._alias = (f"{secrets.randbits(128):040d}" for _ in range(2))

    def escape_all(self, value: Any) -> Any:
        """A copy of JSON-like `value`, with a placeholder for each special token or tag that its strings spell."""
        if isinstance(value, str):
            return self._rename(self._tag_pattern, value, self._placeholder)
        if isinstance(value, Mapping):
            return {self.escape_all(key): self.escape_all(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape_all(item) for item in value]
        return value

    def escape_special_only(self, text: str) -> str:
        """Escapes only the tokens that the tokenizer marks special, and leaves the other tags."""
        return self._rename(self._special_pattern, text, self._placeholder)

    def encode(self, rendered: str, context: int | None) -> list[int]:
        """Tokenises a template's output. Whatever was escaped is encoded as ordinary text."""
        if self._placeholder not in rendered:
            return encode(self._tokenizer, rendered, context)
        text = re.sub(
            self._placeholder + r"(\d{8})",
            lambda found: self._specials[int(found[1])].content,
            self._rename(self._tag_pattern, rendered, self._alias),
        )
        tokenizer, real_ids = self._alias_tokenizer
        return [real_ids.get(i, i) for i in encode(tokenizer, text, context)]

    def _rename(self, spelling: re.Pattern[str], text: str, prefix: str) -> str:
        return spelling.sub(lambda found: f"{prefix}{self._ids[found[0]]:08d}", text)

    @cached_property
    def _alias_tokenizer(self) -> tuple[Tokenizer, dict[int | None, int]]:
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.add_special_tokens([token.content for token in self._specials.values() if not token.special])
        tokenizer.encode_special_tokens = True
        aliases = {
            i: AddedToken(f"{self._alias}{i:08d}", lstrip=real.lstrip, rstrip=real.rstrip, normalized=real.normalized)
            for i, real in self._specials.items()
        }
        tokenizer.add_tokens(list(aliases.values()))
        return tokenizer, {tokenizer.token_to_id(alias.content): i for i, alias in aliases.items()}


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    return re.compile(_trie_pattern(sorted(set(spellings))) or "(?!)")


def _trie_pattern(spellings: list[str]) -> str:
    """A regex for the longest spelling, as a trie. A flat one would try hundreds at each `<`, holding the GIL."""
    if len(spellings) < 2:
        return re.escape("".join(spellings))
    stem = commonprefix(spellings)  # noqa: RUF071
    subtries = groupby((spelling[len(stem) :] for spelling in spellings), lambda rest: rest[:1])
    # The empty suffix sorts first, and must be tried last.
    return f"{re.escape(stem)}(?:{'|'.join(reversed([_trie_pattern(list(rests)) for _, rests in subtries]))})"
