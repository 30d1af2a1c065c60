"""Shows an answer, as it streams or as JSON."""

import dataclasses
import sys
from typing import Any

from forecheck import Chunk, Engine, Result
from forecheck.cli.flags import FlagValues
from forecheck.cli.terminal import eprint, escape_controls, stats_line

_STYLES = {"model": "32", "lookup": "36", "prediction": "35", "grammar": "33", "target": "39", "discarded": "31;9"}


class AnswerPrinter:
    """Streams an answer to standard output, with each tool call as a line of JSON, and thinking to standard error.

    If standard output is no terminal, it gets no colours, and a coloured copy follows on standard error.
    """

    def __init__(self, engine: Engine, flags: FlagValues, writes_answer: bool = True) -> None:
        self._engine = engine
        self._shows_discarded = flags["show_discarded"]
        self._is_coloured = flags["show_speculation"] or self._shows_discarded
        self._writes_answer = writes_answer
        self._is_terminal = writes_answer and sys.stdout.isatty()
        self._coloured_copy = ""
        self._line_is_open = False
        self._is_thinking = False
        self._call_separator = ""  # printed before a tool call, to end the preceding text or call

    def show(self, chunk: Chunk) -> None:
        text = self._answer_text(chunk)
        if self._writes_answer:
            self._show_thinking(chunk, has_ended=bool(text or chunk.stats))
            if not self._is_thinking:
                print(self._render(chunk, text) if self._is_terminal else text, end="", flush=True)
            self._line_is_open = not text.endswith("\n") if text else self._line_is_open
        if self._is_coloured and not self._is_terminal:
            self._coloured_copy += self._render(chunk, chunk.reasoning + text)
        if chunk.stats:
            self.end_line()
            if self._is_coloured:
                legend = [_styled(name, name) for name in _STYLES if name != "discarded" or self._shows_discarded]
                print(self._coloured_copy + "\n" * bool(self._coloured_copy) + " ".join(legend), file=sys.stderr)
            eprint(stats_line(chunk.stats, was_cut_off=chunk.finish_reason == "length"))

    def end_line(self) -> None:
        self._end_thinking()
        if self._line_is_open:
            print(file=sys.stdout if self._is_terminal else sys.stderr, flush=True)
        self._line_is_open = False

    def _answer_text(self, chunk: Chunk) -> str:
        text = chunk.text
        if text:
            self._call_separator = "\n"
        for part in chunk.tool_calls:
            if part.name is not None:
                text += f'{self._call_separator}{{"name": "{part.name}", "arguments": '
                self._call_separator = "}\n"
            text += part.arguments
        return text + "}\n" if chunk.finish_reason == "stop" and self._call_separator == "}\n" else text

    def _show_thinking(self, chunk: Chunk, has_ended: bool) -> None:
        if chunk.reasoning:
            text = self._render(chunk, chunk.reasoning) if self._is_terminal else escape_controls(chunk.reasoning)
            print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True)
            self._is_thinking = True
        if has_ended:
            self._end_thinking()

    def _end_thinking(self) -> None:
        if self._is_thinking:
            print("\n", file=sys.stderr, flush=True)
        self._is_thinking = False

    def _render(self, chunk: Chunk, text: str) -> str:
        text = escape_controls(text.replace("\r\n", "\n"))
        if not self._is_coloured:
            return text
        wrong = self._engine.decode(chunk.discarded) if self._shows_discarded else ""
        return _styled(escape_controls(wrong).replace("\n", "\\n"), "discarded") + _styled(text, chunk.origin)


def result_to_json(result: Result) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(result).items() if value or name == "text"}


def _styled(text: str, style: str) -> str:
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if text else ""
