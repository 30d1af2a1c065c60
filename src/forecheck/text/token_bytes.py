"""The bytes that each token stands for, which may be only a part of a character."""

import re

from tokenizers import Tokenizer

# Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
_SPELLINGS = {byte: character for character, byte in _BYTES.items()}
_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")
_SPACE_MARK = "▁"


class TokenBytes:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.specials = {i: token.content for i, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        # Decoders can be composed in many ways, so the kind of decoder is detected from its output.
        decode = tokenizer.decoder.decode if tokenizer.decoder else " ".join
        self._is_byte_level = decode(["a", "Ġb"]) == "a b"
        self._has_fallback = decode(["a", "<0x62>"]) == "ab"
        # Whether a text is its tokens' bytes joined. WordPiece, for one, puts spaces between them.
        self.is_concatenative = self._is_byte_level or decode(["a", _SPACE_MARK + "b", "c"]) == "a bc"

    def of(self, token: int) -> bytes:
        """The bytes of one token: a special token's spelling, or nothing for an id that only pads the vocabulary."""
        spelling: str = self._tokenizer.id_to_token(token) or ""
        if token in self.specials:
            return spelling.encode()
        if self._is_byte_level:
            try:
                return bytes(map(_BYTES.__getitem__, spelling))
            except KeyError:  # An added token is spelled as it reads.
                return spelling.encode()
        if self._has_fallback and (byte := _FALLBACK.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        return spelling.replace(_SPACE_MARK, " ").encode()

    def find(self, data: bytes) -> int | None:
        """The token that stands for exactly these bytes, if there is one."""
        if self._is_byte_level:
            spelling = data.decode("latin-1").translate(_SPELLINGS)
        else:
            spelling = data.decode(errors="replace").replace(" ", _SPACE_MARK)
        found: int | None = None if "\ufffd" in spelling else self._tokenizer.token_to_id(spelling)
        if found is None and self._has_fallback and len(data) == 1:
            found = self._tokenizer.token_to_id(f"<0x{data[0]:02X}>")
        return found
