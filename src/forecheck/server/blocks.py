"""Writes a reply in blocks, so that one of a hundred megabytes is never in memory as a whole."""

from collections.abc import Iterator
from itertools import islice

from forecheck.server import limits
from forecheck.server.exchange import encode

BLOCK_BYTES = 1 << 20
_ITEMS_AT_ONCE = 128


def json_pieces(value: object) -> Iterator[bytes]:
    """The JSON that `encode` would write. An iterator stands for a list whose items are made as they are written."""
    if isinstance(value, dict):
        yield b"{"
        for index, (key, item) in enumerate(value.items()):
            yield b"," * bool(index) + encode(str(key)) + b":"
            yield from json_pieces(item)
        yield b"}"
    elif isinstance(value, list) and len(value) <= limits.ANSWERS:  # Each of so few items may be large.
        yield b"["
        for index, item in enumerate(value):
            yield b"," * bool(index)
            yield from json_pieces(item)
        yield b"]"
    elif isinstance(value, list | Iterator):
        items = iter(value)
        yield b"["
        for index, batch in enumerate(iter(lambda: list(islice(items, _ITEMS_AT_ONCE)), [])):
            yield b"," * bool(index) + encode(batch)[1:-1]
        yield b"]"
    else:
        yield encode(value)


def next_block(pieces: Iterator[bytes]) -> bytes:
    """Takes pieces until they fill a block. Only the last block is shorter than `BLOCK_BYTES`."""
    block, size = [], 0
    for piece in pieces:
        block.append(piece)
        if (size := size + len(piece)) >= BLOCK_BYTES:
            break
    return b"".join(block)
