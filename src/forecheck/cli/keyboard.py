"""Reads one message from the keyboard or a pipe."""

import contextlib
import re
import select
import sys

from forecheck.cli.terminal import report

_QUOTES = '"""'
# Nobody types the next line so soon, so it was pasted, in a terminal that does not mark its pastes.
_PASTE_SECONDS = 0.02


def enable_line_editing() -> None:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline

            # A pasted block is then edited as one line.
            readline.parse_and_bind("set enable-bracketed-paste on")


def read_message() -> str | None:
    """None at the end of the input. Ctrl-C drops what was typed, as in a shell."""
    lines: list[str] = []
    try:
        while True:
            was_typed_ahead = _is_waiting(0) and not lines
            lines.append(_read_line("... " if lines else "> "))
            if _is_open(lines) or (not was_typed_ahead and _is_waiting(_PASTE_SECONDS)):
                continue
            if not lines[-1].endswith("\\"):
                break
            lines[-1] = lines[-1][:-1]
    except KeyboardInterrupt:
        report("")
        return ""
    except EOFError:
        report("")
        if not lines:
            return None
    return unquoted("\n".join(lines))


def unquoted(text: str) -> str:
    inner = text.removeprefix(_QUOTES).removesuffix(_QUOTES)
    return inner.strip("\n") if len(inner) == len(text) - 6 and _QUOTES not in inner else text


def _is_open(lines: list[str]) -> bool:
    return bool(re.match(f"(/system |/set system )?{_QUOTES}", lines[0])) and "\n".join(lines).count(_QUOTES) == 1


def _is_waiting(seconds: float) -> bool:
    return sys.stdin.isatty() and bool(select.select([sys.stdin], [], [], seconds)[0])


def _read_line(prompt: str) -> str:
    if sys.stdin.isatty() and not sys.stdout.isatty():
        print(prompt, end="", file=sys.stderr, flush=True)
    # Piped input may come from a file with a byte-order mark and CRLF.
    return input(prompt if sys.stdin.isatty() and sys.stdout.isatty() else "").lstrip("\ufeff").removesuffix("\r")
