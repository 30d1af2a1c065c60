"""`forecheck chat`."""

import contextlib
import json
import os
import re
import secrets
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import rich_click as click

from forecheck import ContextLengthError, Engine, ForecheckError, ModelError, OptionError, PromptError
from forecheck.cli import flags, keyboard
from forecheck.cli.display import Display
from forecheck.cli.saved_chat import Chat, load_chat, save_chat
from forecheck.cli.terminal import report

_HELP = '''\
/system TEXT       Set the system prompt. Alone, it shows it
/set NAME VALUE    Set an option, named as its flag: /set temperature 0.5. Alone, it shows them
/unset NAME        Go back to the default, for an option or for system
/retry             Answer the last message again
/undo              Take back the last message and its answer
/save FILE         Save the conversation, its system prompt and its options
/load FILE         Go on from a saved conversation
/clear             Start over
/exit              Leave, as Ctrl-D does
Ctrl-C stops an answer. A pasted block is one message.
To type several lines, end each with \\, or put """ around them.'''
_FLAGS = {name.lstrip("-"): each for each in flags.ANSWER for name in each.opts}


@flags.command(flags.SYSTEM, *flags.MODEL, *flags.PROMPT_CACHE, *flags.ANSWER)
def chat(system: str | None, **values: Any) -> None:
    """Hold a conversation in the terminal."""
    options = flags.read_options(values)
    engine = flags.load_engine(values)
    if not engine.info.has_chat_template:
        raise ModelError(f"{engine.info.model} has no chat template. Use `forecheck generate`, or a chat model.")
    session = _Session(engine, values, Chat(system, options))
    keyboard.enable_line_editing()
    report("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D leaves.")
    while (text := keyboard.read_message()) is not None and text.strip() not in ("/exit", "/quit", "/bye"):
        try:
            session.take(text)
        except ForecheckError as error:
            report(f"error: {error}" + " /clear starts over." * isinstance(error, ContextLengthError))


class _Session:
    def __init__(self, engine: Engine, values: dict[str, Any], chat: Chat) -> None:
        self._engine, self._values = engine, values
        self._unanswered: str | None = None
        self._chat = chat
        self._adopt(chat)

    def take(self, text: str) -> None:
        """Whatever is no command is a message, such as a path or a model's own /no_think."""
        plain: dict[str, Callable[[], None]] = {"/retry": self._retry, "/undo": self._undo, "/clear": self._clear}
        plain |= dict.fromkeys(["/help", "/?"], lambda: report(_HELP))
        with_rest = {"/system": self._system, "/set": self._set, "/unset": self._unset}
        with_rest |= {"/save": self._save, "/load": self._load}
        word, rest = _first_word(text)
        if word in with_rest:
            with_rest[word](rest)
        elif word in plain and not rest:
            plain[word]()
        elif word:
            self._answer(self._chat.messages, text, self._chat.options)

    def _answer(self, earlier: list[dict[str, str]], text: str, options: dict[str, Any]) -> None:
        """The conversation stays as it was if there is no answer."""
        opening = [] if self._chat.system is None else [{"role": "system", "content": self._chat.system}]
        asked, pieces = [*earlier, {"role": "user", "content": text}], []
        screen = Display(self._engine, self._values)
        self._unanswered = text if earlier is self._chat.messages else None
        try:
            with contextlib.closing(self._engine.stream(opening + asked, **options)) as stream:
                for chunk in stream:
                    pieces.append(chunk.text)
                    screen.show(chunk)
        except KeyboardInterrupt:
            screen.end_line()
            report("Stopped.")
        if pieces:
            self._chat = replace(self._chat, messages=[*asked, {"role": "assistant", "content": "".join(pieces)}])
            self._unanswered = None
            if not sys.stdout.isatty():
                print(flush=True)

    def _retry(self) -> None:
        messages, options = self._chat.messages, self._chat.options
        if self._unanswered is not None:
            self._answer(messages, self._unanswered, options)
        else:  # The same seed would give the same answer.
            last = self._last_question()
            self._answer(messages[:last], messages[last]["content"], options | {"seed": secrets.randbits(63)})

    def _undo(self) -> None:
        if self._unanswered is None:
            self._chat = replace(self._chat, messages=self._chat.messages[: self._last_question()])
        self._unanswered = None
        report(f"Took back the last message. {len(self._chat.messages)} messages are left.")

    def _last_question(self) -> int:
        if not (asked := [index for index, each in enumerate(self._chat.messages) if each["role"] == "user"]):
            raise OptionError("There is no message yet.")
        return asked[-1]

    def _clear(self) -> None:
        self._chat, self._unanswered = replace(self._chat, messages=[]), None

    def _system(self, rest: str) -> None:
        if rest:
            self._adopt(replace(self._chat, system=keyboard.unquoted(rest)))
        else:
            report(self._chat.system or "There is no system prompt but the model's own.")

    def _set(self, rest: str) -> None:
        name, value = _first_word(rest.removeprefix("parameter "))  # As Ollama has it.
        if name == "system":
            return self._system(value)
        if not name:
            options = {key: each for key, each in self._chat.options.items() if each != {}}
            return report("\n".join(f"{key} {json.dumps(each, ensure_ascii=False)}" for key, each in options.items()))
        flag, options = _flag(name), dict(self._chat.options)
        if flag.name == "stop" and (quoted := re.fullmatch(r'"(.+)"', value)):
            value = quoted[1]
        try:
            given = flag.type.convert(value or ("on" if flag.is_flag else ""), flag, None)
        except click.BadParameter as cause:
            raise OptionError(f"/set {name}: {cause.message}") from None
        values = {"template_option": (), str(flag.name): (given,) if flag.multiple else given}
        for key, new in flags.read_options(values).items():
            old = options.get(key)
            is_added = isinstance(old, dict) and key != "json_schema"
            options[key] = old | new if is_added else [*(old or ()), *new] if key == "stop" else new
        # Neither is valid without the other.
        if flag.name == "threshold":
            options["accept"] = "threshold"
        elif flag.name == "accept" and given != "threshold":
            options.pop("threshold", None)
        self._adopt(replace(self._chat, options=options))
        self._values |= values
        return None

    def _unset(self, rest: str) -> None:
        if rest == "system":
            return self._adopt(replace(self._chat, system=None))
        name = str(_flag(rest).name)
        keys = {"accept", "threshold"} if name in ("accept", "threshold") else {name, f"{name}s"}
        self._values[name] = None
        return self._adopt(replace(self._chat, options={k: v for k, v in self._chat.options.items() if k not in keys}))

    def _save(self, rest: str) -> None:
        save_chat(self._chat, self._engine.info.model, path := _path(rest))
        report(f"Saved {len(self._chat.messages)} messages in {path}.")

    def _load(self, rest: str) -> None:
        loaded, model = load_chat(_path(rest))
        self._adopt(loaded)
        self._unanswered = None
        for message in loaded.messages:
            report("> " * (message["role"] == "user") + message["content"])
        other = f" They were written with {model}." if model != self._engine.info.model else ""
        report(f"Loaded {len(loaded.messages)} messages.{other}")

    def _adopt(self, chat: Chat) -> None:
        """Refuses a bad option now, and not at each later message."""
        with contextlib.suppress(PromptError):
            self._engine.stream([{"role": "user", "content": ""}], **chat.options)
        self._chat = chat


def _first_word(text: str) -> tuple[str, str]:
    word, rest, *_ = *text.strip().split(maxsplit=1), "", ""
    return word, rest


def _flag(name: str) -> click.Option:
    if (found := _FLAGS.get(name.lstrip("-").replace("_", "-").replace("template-options", "template-option"))) is None:
        raise OptionError(f"There is no option {name!r:.40}. There are {', '.join(_FLAGS)}.")
    return found


def _path(text: str) -> Path:
    """A terminal puts quotes around a file that is dropped on it."""
    if not (name := text.strip("'\"")) or "\0" in name:
        raise OptionError("Name a file, as in /save chat.json.")
    return Path(os.path.expanduser(name))  # noqa: PTH111 - Path's raises.
