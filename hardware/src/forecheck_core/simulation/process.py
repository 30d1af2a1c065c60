"""Lays a program out in memory as Linux would: its segments, a heap above them, and its arguments on a stack."""

import os
import struct
from dataclasses import dataclass
from itertools import accumulate

from forecheck_core.errors import CoreError
from forecheck_core.programs.elf import NAME, Program, Segment

STACK_BYTES = 8 << 20
HEAP_BYTES = 1 << 30
_PAGE = 4096


@dataclass(frozen=True)
class Process:
    image: bytes  # As `Memory::load` reads it.
    stack_pointer: int
    below_stack: range
    heap: range


def lay_out(program: Program) -> Process:
    bottom = _place_for_stack(program)
    arguments = _arguments([NAME, *program.arguments], bottom + STACK_BYTES)
    stack = Segment(bottom, STACK_BYTES, b"", writable=True, executable=False)
    last = program.segments[-1]
    heap = _whole_pages(last.address + last.size)
    ceiling = bottom - STACK_BYTES if heap < bottom else 2**32 - _PAGE
    image = b"".join(map(_image, (*program.segments, stack, arguments)))
    below_stack = range(bottom - STACK_BYTES, bottom)
    return Process(image, arguments.address, below_stack, range(heap, min(heap + HEAP_BYTES, ceiling)))


def _place_for_stack(program: Program) -> int:
    """The highest place below 2 GiB, or else above it, with a stack's length of unmapped memory on each side."""
    for start in (*range(2**31 - 2 * STACK_BYTES, 0, -STACK_BYTES), *range(2**31, 2**32 - STACK_BYTES, STACK_BYTES)):
        low, high = start - STACK_BYTES, start + 2 * STACK_BYTES
        if all(each.address >= high or each.address + each.size <= low for each in program.segments):
            return start
    raise CoreError("The program's segments leave no room for a stack.")


def _arguments(words: list[str], top: int) -> Segment:
    """argc, argv, and the zeros that end argv, an empty environment and no auxiliary values. Then the strings."""
    strings, table = [os.fsencode(word) + b"\0" for word in words], struct.Struct(f"<{1 + len(words)}I16x")
    *offsets, end = accumulate(map(len, strings), initial=table.size)
    start = top - _whole_pages(end)
    data = table.pack(len(words), *(start + offset for offset in offsets)) + b"".join(strings)
    return Segment(start, len(data), data, writable=True, executable=False)


def _whole_pages(size: int) -> int:
    return size + -size % _PAGE


def _image(segment: Segment) -> bytes:
    rights = 1 | segment.writable << 1 | segment.executable << 2
    return struct.pack("<4I", segment.address, segment.size, rights, len(segment.data)) + segment.data
