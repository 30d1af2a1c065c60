"""Tokenises a user's text, which may be long."""

from collections.abc import Iterator

from tokenizers import Tokenizer

from forecheck.errors import ContextLengthError, PromptError
from forecheck.text.windowed_encoding import encode_in_windows

# A text up to this size is tokenised to its end even if it is too long, so that the error gives its exact length.
_SMALL_BYTES = 1 << 18


def encode(tokenizer: Tokenizer, text: str, context: int | None = None) -> list[int]:
    """Token ids, without BOS. A long text raises ContextLengthError as soon as it is known to fill `context`."""
    tokens: list[int] = []
    # Equal ids share one object, which would otherwise take four times the memory of the list.
    shared: dict[int, int] = {}
    min_length, is_large = 0, len(text[: _SMALL_BYTES + 1].encode()) > _SMALL_BYTES
    for ids, at_least_more in encode_in_windows(tokenizer, text):
        if context is not None and is_large and min_length >= context:
            raise too_long(min_length, context, is_lower_bound=True)
        tokens += map(shared.setdefault, ids, ids)
        min_length = len(tokens) + at_least_more
    return tokens


def encode_in_pieces(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    """The ids that `encode` gives, a few thousand at a time."""
    return (chunk.ids for chunk in encode_in_windows(tokenizer, text))


def start_tokens(tokenizer: Tokenizer) -> list[int]:
    """The ids that the tokenizer puts before any text, which is usually one BOS token or nothing."""
    encoding = tokenizer.encode("a")
    return list(encoding.ids[: next((i for i, own in enumerate(encoding.sequence_ids) if own is not None), 0)])


def with_start_tokens(tokens: list[int], start: list[int]) -> list[int]:
    """Prepends `start`, unless the tokens already begin with it or there are none."""
    return start + tokens if start and tokens and tokens[: len(start)] != start else tokens


def too_long(tokens: int, context: int, is_lower_bound: bool = False) -> ContextLengthError:
    return ContextLengthError(
        f"The prompt has {'at least ' * is_lower_bound}{tokens} tokens, and the context holds {context}, the answer "
        "included. Shorten the prompt, or raise the context if the model allows.",
        tokens,
        context,
        is_lower_bound,
    )


def require_unicode(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as cause:
        raise PromptError(f"{name} is not valid Unicode: it holds {text[cause.start]!a}. Use UTF-8.") from None
    return text
