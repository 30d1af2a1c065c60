"""Turns a text, or a query and a document, into the tokens that an embedding model or a reranker reads."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from forecheck import checks
from forecheck.checkpoints.pooling import Pooling
from forecheck.errors import ContextLengthError, PromptError
from forecheck.text.encoding import encode_in_pieces, require_unicode

# Clients send these to any model, so one that has no such prefix uses its default. Each lists its other names.
_USUAL_PROMPTS = {"query": ("query",), "document": ("document", "passage", "corpus")}


class EncodedText(NamedTuple):
    tokens: list[int]
    second_start: int  # where the tokens of type 1 begin, or else their number
    is_truncated: bool


class _Frame(NamedTuple):
    """The special tokens before, between and after the texts, as the tokenizer's own template puts them."""

    parts: list[list[int]]
    has_types: bool  # whether the second text and its end are of type 1

    @classmethod
    def of(cls, tokenizer: Tokenizer, count: int) -> "_Frame":
        encoding = tokenizer.encode("a", "a" if count == 2 else None)
        parts, passed = [list[int]() for _ in range(count + 1)], 0
        for token, text in zip(encoding.ids, encoding.sequence_ids, strict=True):
            if text is None:
                parts[passed].append(token)
            else:
                passed = text + 1
        return cls(parts, any(encoding.type_ids))


class TextEncoder:
    def __init__(self, tokenizer: Tokenizer, pooling: Pooling, context: int, vocab_size: int) -> None:
        self._pooling, self._context, self._vocab_size = pooling, context, vocab_size
        self._frames = {count: _Frame.of(tokenizer, count) for count in (1, 2)}
        self._tokenizer = copy.copy(tokenizer)
        self._tokenizer.encode_special_tokens = True  # A "[SEP]" in a text is that text, and no separator.

    def prefix(self, prompt_name: object) -> str:
        prompts, default = self._pooling.prompts, self._pooling.default_prompt
        if prompt_name is None:
            return default
        name = checks.choice("prompt_name", prompt_name, dict.fromkeys([*_USUAL_PROMPTS, *prompts]))
        return next((prompts[each] for each in _USUAL_PROMPTS.get(name, [name]) if each in prompts), default)

    def tokenize(self, text: object, label: str, prefix: str = "") -> list[int]:
        """The text's own tokens. Those of a long text end somewhere past the context."""
        tokens: list[int] = []
        for piece in self._pieces(text, label, prefix):
            if len(tokens := tokens + piece) > self._context:
                break
        return tokens

    def encode(self, text: object, adds_special_tokens: bool) -> list[int]:
        """All of a text's tokens, however many, for a caller that wants to count them."""
        start, end = self._frames[1].parts if adds_special_tokens else ([], [])
        return [*start, *itertools.chain.from_iterable(self._pieces(text, "The text", "")), *end]

    def _pieces(self, text: object, label: str, prefix: str) -> Iterator[list[int]]:
        if not isinstance(text, str):
            raise PromptError(f"{label} must be a string, not {type(text).__name__}.")
        text = prefix + require_unicode(text, label)
        return encode_in_pieces(self._tokenizer, text.lower() if self._pooling.lowercase else text)

    def frame(self, texts: Sequence[list[int]], label: str, truncate: bool) -> EncodedText:
        """Joins one or two texts with their special tokens. Truncation takes from the end of the longer first."""
        frame = self._frames[len(texts)]
        added, lengths = sum(map(len, frame.parts)), [len(text) for text in texts]
        self._check_length(sum(lengths) + added, label, truncate and added < self._context)
        room = self._context - added
        if is_truncated := sum(lengths) > room:
            shorter = min(*lengths, room // 2) if len(texts) == 2 else 0
            lengths = [shorter] * len(texts)
            lengths[max(reversed(range(len(texts))), key=lambda i: len(texts[i]))] = room - shorter
        parts = (text[:length] + end for text, length, end in zip(texts, lengths, frame.parts[1:], strict=True))
        tokens = list(itertools.chain(frame.parts[0], *parts))
        if not tokens:
            raise PromptError(f"{label} is empty, and this model adds no token to it.")
        second_length = lengths[-1] + len(frame.parts[-1]) if frame.has_types and len(texts) == 2 else 0
        return EncodedText(tokens, len(tokens) - second_length, is_truncated)

    def from_ids(self, ids: Sequence[object], label: str, truncate: bool) -> EncodedText:
        """Token ids are read as they are, with no special token added."""
        if not ids:
            raise PromptError(f"{label} has no tokens.")
        self._check_length(len(ids), label, truncate)
        tokens = [checks.integer("A token id", token, 0, self._vocab_size - 1) for token in ids[: self._context]]
        return EncodedText(tokens, len(tokens), len(ids) > self._context)

    def _check_length(self, length: int, label: str, may_truncate: bool) -> None:
        if length > self._context and not may_truncate:
            raise ContextLengthError(
                f"{label} has at least {length} tokens, and the model reads {self._context}. "
                "Split it, or ask for truncation.",
                length,
                self._context,
                is_lower_bound=True,
            )
