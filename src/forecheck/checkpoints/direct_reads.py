"""Reads a file past the page cache. A model that is larger than memory would only evict from it what is needed next."""

import contextlib
import errno
import fcntl
import mmap
import os
import weakref

import numpy as np
from numpy.typing import NDArray

# A direct read's offset, length and buffer must be multiples of the disk's block size, which is at most this.
_ALIGNMENT = 4096
_HUGE_PAGE = 2 << 20
MAX_DIRECT_BYTES = _HUGE_PAGE - 2 * _ALIGNMENT  # that a huge page holds at any offset

_spare_mappings: list[mmap.mmap] = []


def bypass_page_cache(descriptor: int) -> None:
    """Turns on direct reads for an open file, if its file system has them."""
    with contextlib.suppress(OSError):
        if hasattr(fcntl, "F_NOCACHE"):
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
        else:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)


def new_buffer(size: int, is_direct: bool) -> NDArray[np.uint8]:
    """A buffer for `read_aligned` to read `size` bytes with, at any offset.

    A direct read into one huge page is one transfer. Small pages need one each, which can be five times slower.
    """
    if not is_direct or size > MAX_DIRECT_BYTES:
        return _aligned(np.empty(size + 3 * _ALIGNMENT, np.uint8), _ALIGNMENT)
    try:
        mapping = _spare_mappings.pop()
    except IndexError:
        mapping = mmap.mmap(-1, 2 * _HUGE_PAGE, mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    buffer = np.frombuffer(mapping, np.uint8)
    weakref.finalize(buffer, _spare_mappings.append, mapping)  # once no view of the buffer is left
    return _aligned(buffer, _HUGE_PAGE)


def _aligned(buffer: NDArray[np.uint8], alignment: int) -> NDArray[np.uint8]:
    return buffer[-buffer.ctypes.data % alignment :]


def read_aligned(descriptor: int, offset: int, size: int, buffer: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Reads the whole blocks that hold a range of a file, and returns the range, or what the file has of it."""
    lead, filled = offset % _ALIGNMENT, 0
    blocks = buffer[: lead + size + -(lead + size) % _ALIGNMENT]
    while filled < lead + size and (count := _read(descriptor, blocks[filled:], offset - lead + filled)):
        filled += count
    return blocks[lead : min(filled, lead + size)]


def _read(descriptor: int, buffer: NDArray[np.uint8], offset: int) -> int:
    try:
        return os.preadv(descriptor, [buffer.data], offset)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)  # Some file systems accept direct reads, and then refuse each one.
    return os.preadv(descriptor, [buffer.data], offset)
