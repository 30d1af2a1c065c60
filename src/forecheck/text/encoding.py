"""Tokenises a user's text, which may be long. The tokenizer takes about 150 bytes of memory for each byte of it."""

import re
from collections.abc import Iterator

from tokenizers import Encoding, Tokenizer

from forecheck.errors import ContextLengthError, PromptError

_PIECE_CHARACTERS = 1 << 16
# A text up to this size is tokenised at once, without being counted first.
_SMALL_BYTES = 1 << 18
# The most tokens that a cut can add, as when it falls inside a special token's spelling.
_TOKENS_PER_CUT = 256
_LONG_BLANK = re.compile(rf"(?<!\s)\s{{{_TOKENS_PER_CUT},}}")


def encode(tokenizer: Tokenizer, text: str, context: int | None = None, add_special_tokens: bool = False) -> Encoding:
    """A long text that surely fills `context` is refused as soon as that is known."""
    if context is not None and len(text.encode()) > max(_SMALL_BYTES, context):
        _check_length(tokenizer, text, context)
    # Only the call for batches releases the GIL, and so lets other requests run meanwhile.
    return tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]


def encode_in_pieces(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    """In bounded memory. Next to a cut, the ids may differ from those of the whole text."""
    start = 0
    while start + _PIECE_CHARACTERS < len(text):
        piece = encode(tokenizer, text[start : start + _PIECE_CHARACTERS])
        tokens, characters = len(piece), _PIECE_CHARACTERS
        # Between words if it can be, or all the digits of a long number might be grouped another way.
        word = (piece.token_to_word(tokens - 1) if tokens else None) or 0
        if (place := piece.word_to_chars(word)) and (span := piece.word_to_tokens(word)) and place[0] > characters // 2:
            tokens, characters = span[0], place[0]
        yield piece.ids[:tokens]
        start += characters
    yield encode(tokenizer, text[start:]).ids


def too_long(tokens: int, context: int, is_lower_bound: bool = False) -> ContextLengthError:
    return ContextLengthError(
        f"The prompt has {'at least ' * is_lower_bound}{tokens} tokens, and the context holds {context}, the answer "
        "included. Shorten the prompt, or raise the context if the model allows.",
        tokens,
        context,
        is_lower_bound,
    )


def _check_length(tokenizer: Tokenizer, text: str, context: int) -> None:
    count = 0
    for ids in encode_in_pieces(tokenizer, _without_swallowed_blanks(tokenizer, text)):
        count += max(0, len(ids) - _TOKENS_PER_CUT)
        if count >= context:
            raise too_long(count, context, is_lower_bound=True)


def _without_swallowed_blanks(tokenizer: Tokenizer, text: str) -> str:
    """Some tokens take in the blanks beside them, however many, which a piece cannot see."""
    added = tokenizer.get_added_tokens_decoder().values()
    before, after = (tuple(token.content for token in added if getattr(token, side)) for side in ("rstrip", "lstrip"))

    def remains(blank: re.Match[str]) -> str:
        return "" if text.endswith(before, 0, blank.start()) or text.startswith(after, blank.end()) else blank[0]

    return _LONG_BLANK.sub(remains, text) if before or after else text


def require_unicode(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as cause:
        raise PromptError(f"{name} is not valid Unicode: it holds {text[cause.start]!a}. Use UTF-8.") from None
    return text
