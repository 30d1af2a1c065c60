"""`forecheck chat`."""

import contextlib
import sys
from typing import Any

from forecheck import ContextLengthError, Engine, ModelError, PromptError
from forecheck.cli import flags
from forecheck.cli.display import Display
from forecheck.cli.terminal import report

_HELP = "Ctrl-C stops an answer, /clear starts over, and /exit or Ctrl-D leaves. End a line with \\ to continue it."


@flags.command(flags.SYSTEM, *flags.MODEL, *flags.PROMPT_CACHE, *flags.ANSWER)
def chat(system: str | None, **values: Any) -> None:
    """Hold a conversation in the terminal."""
    options = flags.read_options(values)
    engine = flags.load_engine(values)
    if not engine.info.has_chat_template:
        raise ModelError(f"{engine.info.model} has no chat template. Use `forecheck generate`, or a chat model.")
    with contextlib.suppress(PromptError):
        engine.stream([{"role": "user", "content": ""}], **options)  # Refuses a bad option before anything is typed.
    _enable_line_editing()
    report(_HELP)

    opening = [] if system is None else [{"role": "system", "content": system}]
    history = opening
    while (text := _read_message()) is not None and text.strip() not in ("/exit", "/quit"):
        if text.strip() == "/clear":
            history = opening
        elif text.strip():
            history = _take_turn(engine, history, text, options, Display(engine, values))


def _take_turn(
    engine: Engine, history: list[dict[str, str]], text: str, options: dict[str, Any], screen: Display
) -> list[dict[str, str]]:
    """The history with this turn, or as it was if the turn got no answer."""
    asked, pieces = [*history, {"role": "user", "content": text}], []
    try:
        with contextlib.closing(engine.stream(asked, **options)) as stream:
            for chunk in stream:
                pieces.append(chunk.text)
                screen.show(chunk)
    except KeyboardInterrupt:
        screen.end_line()
        report("Stopped.")
    except PromptError as error:
        report(f"error: {error}" + " /clear starts over." * isinstance(error, ContextLengthError))
    if pieces and not sys.stdout.isatty():
        print(flush=True)
    return [*asked, {"role": "assistant", "content": "".join(pieces)}] if pieces else history


def _read_message() -> str | None:
    """None at the end of the input. Ctrl-C drops what was typed, as in a shell."""
    lines: list[str] = []
    try:
        while (line := _read_line("... " if lines else "> ")).endswith("\\"):
            lines.append(line[:-1])
    except KeyboardInterrupt:
        report("")
        return ""
    except EOFError:
        report("")
        return "\n".join(lines) or None
    return "\n".join([*lines, line])


def _read_line(prompt: str) -> str:
    if sys.stdin.isatty() and not sys.stdout.isatty():
        print(prompt, end="", file=sys.stderr, flush=True)
    # Piped input may come from a file with a byte-order mark and CRLF.
    return input(prompt if sys.stdin.isatty() and sys.stdout.isatty() else "").lstrip("\ufeff").removesuffix("\r")


def _enable_line_editing() -> None:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline

            # A pasted block is then one message, not one for each of its lines.
            readline.parse_and_bind("set enable-bracketed-paste on")
