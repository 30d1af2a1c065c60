"""Tokenises a user's text, which may be long."""

from tokenizers import Encoding, Tokenizer


def encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> Encoding:
    """Only the call for batches releases the GIL, and so lets other requests run meanwhile."""
    return tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]
