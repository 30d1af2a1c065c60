"""Serialises a reply in blocks, so that a reply of a hundred megabytes is never in memory as a whole."""

from collections.abc import Iterator
from itertools import islice

from forecheck.server import limits
from forecheck.server.output.encoding import encode_json

BLOCK_BYTES = 1 << 20
_ITEMS_PER_PIECE = 128


def json_pieces(value: object) -> Iterator[bytes]:
    """The value's JSON, piece by piece. An iterator is written as a list, and its items are made only then."""
    if isinstance(value, dict):
        yield b"{"
        for index, (key, item) in enumerate(value.items()):
            yield b"," * bool(index) + encode_json(str(key)) + b":"
            yield from json_pieces(item)
        yield b"}"
    elif isinstance(value, list) and len(value) <= limits.ANSWERS:  # Perhaps a list of choices, each large.
        yield b"["
        for index, item in enumerate(value):
            yield b"," * bool(index)
            yield from json_pieces(item)
        yield b"]"
    elif isinstance(value, list | Iterator):
        items = iter(value)
        yield b"["
        for index, batch in enumerate(iter(lambda: list(islice(items, _ITEMS_PER_PIECE)), [])):
            yield b"," * bool(index) + encode_json(batch)[1:-1]
        yield b"]"
    else:
        yield encode_json(value)


def next_block(pieces: Iterator[bytes]) -> bytes:
    """Joins pieces until they fill a block. Only the last block is shorter than `BLOCK_BYTES`."""
    block, size = [], 0
    for piece in pieces:
        block.append(piece)
        if (size := size + len(piece)) >= BLOCK_BYTES:
            break
    return b"".join(block)
