"""Shows an answer as it streams."""

import sys
from typing import TextIO

from forecheck import Chunk, Engine
from forecheck.cli.flags import DisplayFlags
from forecheck.cli.terminal import closing_line, printable, report

_STYLES = {"model": "32", "lookup": "36", "prediction": "35", "target": "39", "discarded": "31;9"}


class Display:
    """Standard output gets the bare answer unless it is a terminal. Colours then go to standard error."""

    def __init__(self, engine: Engine, flags: DisplayFlags, writes_answer: bool = True) -> None:
        self._engine = engine
        self._shows_discarded = flags.show_discarded
        self._is_coloured = flags.show_speculation or flags.show_discarded
        on_screen = writes_answer and sys.stdout.isatty()
        self._pipe = sys.stdout if writes_answer and not on_screen else None
        self._screen: TextIO | None = sys.stdout if on_screen else sys.stderr if self._is_coloured else None
        self._line_is_open = False

    def show(self, chunk: Chunk) -> None:
        if self._pipe:
            print(chunk.text, end="", file=self._pipe, flush=True)
        if self._screen:
            print(self._render(chunk), end="", file=self._screen, flush=True)
        if chunk.text and (self._pipe or self._screen):
            self._line_is_open = not chunk.text.endswith("\n")
        if chunk.stats:
            self.end_line()
            if self._is_coloured:
                names = [name for name in _STYLES if name != "discarded" or self._shows_discarded]
                print(*(_styled(name, name) for name in names), file=sys.stderr)
            report(closing_line(chunk.stats))

    def end_line(self) -> None:
        if self._line_is_open:
            print(file=self._screen or sys.stderr, flush=True)
        self._line_is_open = False

    def _render(self, chunk: Chunk) -> str:
        text = printable(chunk.text.replace("\r\n", "\n"))
        if not self._is_coloured:
            return text
        wrong = self._engine.decode(chunk.discarded) if self._shows_discarded else ""
        return _styled(printable(wrong).replace("\n", "\\n"), "discarded") + _styled(text, chunk.origin)


def _styled(text: str, style: str) -> str:
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if text else ""
