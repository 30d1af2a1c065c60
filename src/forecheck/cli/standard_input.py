"""Decides whether standard input holds a part of the prompt, and reads it."""

import fcntl
import os
import select
import stat
import sys
import termios
from collections.abc import Iterable
from pathlib import Path

from forecheck.cli.terminal import report
from forecheck.files import decode_text, read_verbatim

PATH = Path("-")
_NAME = "Standard input"
_PATIENCE_SECONDS = 2


def name_of(path: Path) -> str:
    return _NAME if path == PATH else str(path)


def read(path: Path) -> str:
    """The verbatim text of a file, or of standard input for `-`."""
    if path != PATH:
        return read_verbatim(path)
    os.set_blocking(sys.stdin.fileno(), True)  # Otherwise the read would end at the first pause, as if that were all.
    return decode_text(sys.stdin.buffer.read(), _NAME)


def is_piped(flag_values: Iterable[object]) -> bool:
    """Whether standard input is a pipe, a file or a socket that no flag reads already, as `-` or as /dev/stdin."""
    if any(value == PATH or str(value) in ("/dev/stdin", "/dev/fd/0") for value in flag_values):
        return False
    return _kind() in (stat.S_IFIFO, stat.S_IFREG, stat.S_IFSOCK)


def read_beside_prompt() -> str:
    """Piped text that goes with a prompt from elsewhere. A parent process may have left the input open by accident."""
    if not select.select([sys.stdin], [], [], _PATIENCE_SECONDS)[0]:
        # Node.js gives each child process a socket, which stays open though nothing will ever come.
        if _kind() == stat.S_IFSOCK:
            report("Standard input is a socket with nothing to read. To wait for it, pass --prompt-file -")
            return ""
        report("Waiting for standard input. If it holds no part of the prompt, add < /dev/null")
    return read(PATH)


def has_unread_bytes() -> bool:
    """This neither reads nor waits."""
    return any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))


def _kind() -> int:
    return stat.S_IFMT(os.fstat(sys.stdin.fileno()).st_mode)
