"""Shows an answer as it streams."""

import sys

from forecheck import Chunk, Engine
from forecheck.cli.flags import DisplayFlags
from forecheck.cli.terminal import closing_line, printable, report

_STYLES = {"model": "32", "lookup": "36", "prediction": "35", "target": "39", "discarded": "31;9"}


class Display:
    """Standard output gets the bare answer unless it is a terminal. A coloured copy then follows on standard error."""

    def __init__(self, engine: Engine, flags: DisplayFlags, writes_answer: bool = True) -> None:
        self._engine = engine
        self._shows_discarded = flags.show_discarded
        self._is_coloured = flags.show_speculation or flags.show_discarded
        self._writes_answer = writes_answer
        self._is_on_screen = writes_answer and sys.stdout.isatty()
        self._copy = ""
        self._line_is_open = False

    def show(self, chunk: Chunk) -> None:
        if self._writes_answer:
            print(self._render(chunk) if self._is_on_screen else chunk.text, end="", flush=True)
            self._line_is_open = not chunk.text.endswith("\n") if chunk.text else self._line_is_open
        if self._is_coloured and not self._is_on_screen:
            self._copy += self._render(chunk)
        if chunk.stats:
            self.end_line()
            if self._is_coloured:
                legend = [_styled(name, name) for name in _STYLES if name != "discarded" or self._shows_discarded]
                print(self._copy + "\n" * bool(self._copy) + " ".join(legend), file=sys.stderr)
            report(closing_line(chunk.stats, was_cut_off=chunk.finish_reason == "length"))

    def end_line(self) -> None:
        if self._line_is_open:
            print(file=sys.stdout if self._is_on_screen else sys.stderr, flush=True)
        self._line_is_open = False

    def _render(self, chunk: Chunk) -> str:
        text = printable(chunk.text.replace("\r\n", "\n"))
        if not self._is_coloured:
            return text
        wrong = self._engine.decode(chunk.discarded) if self._shows_discarded else ""
        return _styled(printable(wrong).replace("\n", "\\n"), "discarded") + _styled(text, chunk.origin)


def _styled(text: str, style: str) -> str:
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if text else ""
