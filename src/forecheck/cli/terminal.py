"""What the commands write. Text from a model or a file never reaches a terminal as a control code."""

import functools
import io
import logging
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from forecheck import EngineInfo, Stats

# Everything but tab and line feed, and the overrides that reorder text.
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def report(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


class Warnings(logging.Handler):
    """Shows each of the library's warnings once, though a command may load a model twice."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._shown:
            self._shown.add(message)
            report(f"warning: {message}")


class Notes(logging.Handler):
    """Shows what is less than a warning, each time."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            report(record.getMessage())


def prepare_streams() -> None:
    """A pipe gets UTF-8 whatever the locale, and a terminal a stand-in for what it cannot show."""
    for name, mode in [("stdin", "r"), ("stdout", "w"), ("stderr", "w")]:
        if getattr(sys, name) is None:  # It was closed before the start.
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")


def ending_quietly(command: Callable[..., None]) -> Callable[..., None]:
    """Ends without a traceback on Ctrl-C, or when standard output cannot take any more."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
            sys.stdout.flush()
        except KeyboardInterrupt:
            report("")
            sys.exit(130)
        except OSError as error:
            # Python flushes once more at exit, which would fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if not isinstance(error, BrokenPipeError):
                report(f"error: {error}")
                sys.exit(1)

    return run


def load_line(info: EngineInfo) -> str:
    kind = f"{info.draft_head} head " + "inside " * (info.draft == info.model) if info.draft_head else "draft "
    draft = f"{kind}{info.draft} ({info.draft_weights})" if info.draft else "no draft model, lookup only"
    threads = f"{info.threads} thread" + "s" * (info.threads != 1)
    runner = f"{info.kernel_path} kernels" if info.backend == "native" else f"PyTorch on {info.device}"
    line = f"{info.model}: {info.weights} weights, {runner}, {threads}, context {info.context}, {draft}"
    return f"{line}. Why PyTorch: {info.backend_note}" if info.backend_note else line


def closing_line(stats: Stats, was_cut_off: bool) -> str:
    parts = [f"{stats.generated_tokens} token" + "s" * (stats.generated_tokens != 1)]
    if stats.target_passes:
        decoded = stats.generated_tokens - 1
        share = f" ({stats.accepted / stats.drafted:.0%})" if stats.drafted else ""
        parts += [
            f"{decoded / stats.decode_seconds:.1f} tokens/s",
            f"{stats.accepted} of {stats.drafted} guesses accepted{share}",
            f"{decoded / stats.target_passes:.2f} tokens per pass",
        ]
    cached = f" ({stats.cached_tokens} cached)" if stats.cached_tokens else ""
    parts.append(f"prompt of {stats.prompt_tokens}{cached} in {stats.prefill_seconds:.2f} s")
    notes = [". Cut off by the token limit or the context"] * was_cut_off
    notes += [". LOSSY: not what the model would write alone"] * stats.lossy
    return ", ".join(parts) + "".join(notes)
