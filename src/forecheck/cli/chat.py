"""`forecheck chat`."""

import contextlib
import difflib
import json
import os
import re
import secrets
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import rich_click as click

from forecheck import ContextLengthError, Engine, ForecheckError, ModelError, OptionError, PromptError
from forecheck.cli import flags, typed
from forecheck.cli.conversation import Conversation, Versions
from forecheck.cli.display import Display
from forecheck.cli.saved_chat import Chat, chat_to_replace, load_chat, save_chat
from forecheck.cli.terminal import printable, report

_HELP = '''\
/system TEXT       Set the system prompt. Alone, it shows it
/set NAME VALUE    Set an option, named as its flag: /set temperature 0.5. Alone, it shows them
/unset NAME        Go back to the default, for an option or for system
/retry             Answer the last message again
/undo              Take back the last message and its answer
/save FILE         Save the conversation, its system prompt and its options. /save! does not ask
/load FILE         Go on from a saved conversation. /load! does not ask
/clear             Start over
/restore           Go back to before the last /clear, /undo, /retry, /system or /load. Repeat it to go further
/exit              Leave, as Ctrl-D does
Ctrl-C stops an answer. Pasted text is one message, and never a command.
To type several lines, end each with \\, or put """ around them.'''
_FLAGS = {name.lstrip("-"): each for each in flags.ANSWER for name in each.opts}
# Qwen3 and SmolLM3 read these in a message.
_MODEL_SWITCHES = ("/think", "/no_think")


@flags.command(flags.SYSTEM, *flags.MODEL, *flags.PROMPT_CACHE, *flags.ANSWER)
def chat(system: str | None, **values: Any) -> None:
    """Hold a conversation in the terminal."""
    options = flags.read_options(values)
    with _open_source() as source:
        engine = flags.load_engine(values)
        if not engine.info.has_chat_template:
            raise ModelError(f"{engine.info.model} has no chat template. Use `forecheck generate`, or a chat model.")
        session = _Session(engine, values, Chat(system, options), source)
        report("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D leaves.")
        while not session.has_ended:
            with contextlib.suppress(KeyboardInterrupt):  # One Ctrl-C too many must not end the conversation.
                session.take_next()
    if session.has_refused:
        sys.exit(1)


def _open_source() -> contextlib.AbstractContextManager[typed.Source]:
    if not sys.stdin.isatty():
        return contextlib.nullcontext(typed.Pipe())
    # prompt_toolkit is slow to import, and no other command needs it.
    from forecheck.cli.keyboard import Keyboard

    return Keyboard()


class _Session:
    def __init__(self, engine: Engine, values: dict[str, Any], chat: Chat, source: typed.Source) -> None:
        self._engine, self._values, self._source = engine, values, source
        self._check(chat.options)
        self._versions = Versions(Conversation(chat))
        self.has_ended = False
        self.has_refused = False  # a piped command, because it would have lost a conversation
        self._plain_commands: dict[str, Callable[[], None]] = {
            **dict.fromkeys(["/help", "/?"], partial(report, _HELP)),
            **dict.fromkeys(["/exit", "/quit", "/bye"], self._leave),
            "/retry": self._retry,
            "/undo": self._undo,
            "/clear": self._clear,
            "/restore": self._restore,
        }
        self._commands_with_text: dict[str, Callable[[str], None]] = {
            "/system": self._system,
            "/set": self._set,
            "/unset": self._unset,
            "/save": self._save,
            "/save!": partial(self._save, is_forced=True),
            "/load": self._load,
            "/load!": partial(self._load, is_forced=True),
        }

    @property
    def _current(self) -> Conversation:
        return self._versions.current

    @property
    def _chat(self) -> Chat:
        return self._current.chat

    def take_next(self) -> None:
        try:
            self._take(self._source.read() or typed.Entry("/exit"))
        except ForecheckError as error:
            report(f"error: {error}" + " /clear starts over." * isinstance(error, ContextLengthError))

    def _take(self, entry: typed.Entry) -> None:
        word, rest = _first_word(entry.text)
        commands = [*self._plain_commands, *self._commands_with_text]
        if not word:
            return
        if entry.is_literal or not _is_meant_as_command(word, commands):
            self._ask(entry.text, self._chat.options)
        elif word in self._commands_with_text:
            self._commands_with_text[word](rest)
        elif word in self._plain_commands and not rest:
            self._plain_commands[word]()
        else:
            close = difflib.get_close_matches(word.lower(), commands, n=1)
            advice = f"Did you mean {close[0]}?" if close else "/help lists the commands."
            fault = f"{word} takes nothing after it." if word in commands else f"There is no {word:.40}. {advice}"
            raise OptionError(f'{fault} To send the line as a message, put """ around it.')

    def _ask(self, text: str, options: dict[str, Any], in_place_of: int | None = None) -> None:
        """An answer that is stopped or fails stays as far as it got. With none at all, the messages stay as they were.

        `in_place_of` is the index of the first message that this turn replaces.
        """
        opening = [] if self._chat.system is None else [{"role": "system", "content": self._chat.system}]
        asked, pieces = [*self._chat.messages[:in_place_of], {"role": "user", "content": text}], []
        screen = Display(self._engine, self._values)
        try:
            with contextlib.closing(self._engine.stream(opening + asked, **options)) as stream:
                for chunk in stream:
                    pieces.append(chunk.text)
                    screen.show(chunk)
        except KeyboardInterrupt:
            screen.end_line()
            report("Stopped.")
        finally:
            answered = self._current.with_chat(messages=[*asked, {"role": "assistant", "content": "".join(pieces)}])
            if in_place_of is None:
                self._versions.current = replace(
                    answered if pieces else self._current, unanswered=None if pieces else text
                )
            elif pieces:
                self._versions.replace(answered)
            screen.end_line()
            if pieces and not sys.stdout.isatty():
                print(flush=True)

    def _retry(self) -> None:
        if self._current.unanswered is not None:
            self._ask(self._current.unanswered, self._chat.options)
        else:  # The same seed would give the same answer.
            last = self._last_question()
            self._ask(self._chat.messages[last]["content"], self._chat.options | {"seed": secrets.randbits(63)}, last)

    def _undo(self) -> None:
        kept = self._last_question() if self._current.unanswered is None else None
        self._versions.replace(replace(self._current.with_chat(messages=self._chat.messages[:kept]), unanswered=None))
        report(f"Took back the last message. {len(self._chat.messages)} messages are left. /restore brings it back.")

    def _last_question(self) -> int:
        if not (asked := [index for index, each in enumerate(self._chat.messages) if each["role"] == "user"]):
            raise OptionError("There is no message yet.")
        return asked[-1]

    def _clear(self) -> None:
        self._versions.replace(Conversation(replace(self._chat, messages=[])))
        report("Started over. /restore brings the conversation back.")

    def _restore(self) -> None:
        self._versions.restore()
        self._show_messages()
        report(f"Restored {len(self._chat.messages)} messages, with their system prompt and options.")

    def _leave(self) -> None:
        """A pipe has nobody to ask, but its writer has the messages and its reader the answers."""
        question = "The conversation is not saved. Leave?"
        self.has_ended = not self._current.is_unsaved() or self._source.confirm(question, True) is not False

    def _system(self, rest: str) -> None:
        if rest:
            self._versions.replace(self._current.with_chat(system=typed.unquoted(rest)))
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
        self._set_options(options)
        self._values |= values
        return None

    def _unset(self, rest: str) -> None:
        if rest == "system":
            return self._versions.replace(self._current.with_chat(system=None))
        name = str(_flag(rest).name)
        keys = {"accept", "threshold"} if name in ("accept", "threshold") else {name, f"{name}s"}
        self._values[name] = None
        return self._set_options({key: each for key, each in self._chat.options.items() if key not in keys})

    def _set_options(self, options: dict[str, Any]) -> None:
        self._check(options)
        self._versions.current = self._current.with_chat(options=options)

    def _save(self, rest: str, is_forced: bool = False) -> None:
        stored = chat_to_replace(path := _path(rest))
        if stored and not is_forced and not self._current.may_replace(path, stored):
            danger = f"{path} holds another conversation, of {len(stored.messages)} messages."
            self._require_consent(
                danger, "Replace it?", "Nothing was saved. Use another name, or /save! to replace it."
            )
        save_chat(self._chat, self._engine.info.model, path)
        self._versions.current = self._current.kept_in(path)
        left_out = " The message that got no answer is not among them." * (self._current.unanswered is not None)
        report(f"Saved {len(self._chat.messages)} messages in {path}.{left_out}")

    def _load(self, rest: str, is_forced: bool = False) -> None:
        loaded, model = load_chat(path := _path(rest))
        self._check(loaded.options)
        if not is_forced and self._current.is_unsaved():
            remedy = "Nothing was loaded. /save it first, or use /load!."
            self._require_consent("This conversation is not saved.", "Load in its place?", remedy)
        self._versions.replace(Conversation(loaded).kept_in(path))
        self._show_messages()
        other = f" They were written with {model}." if model != self._engine.info.model else ""
        report(f"Loaded {len(loaded.messages)} messages.{other}")

    def _require_consent(self, danger: str, question: str, remedy: str) -> None:
        if not (answer := self._source.confirm(printable(f"{danger} {question}"))):
            self.has_refused |= answer is None
            raise OptionError(f"{danger} {remedy}" if answer is None else remedy)

    def _show_messages(self) -> None:
        for message in self._chat.messages:
            report("> " * (message["role"] == "user") + message["content"])

    def _check(self, options: dict[str, Any]) -> None:
        """Refuses a bad option at once, and not at each later message."""
        with contextlib.suppress(PromptError):
            self._engine.stream([{"role": "user", "content": ""}], **options)


def _is_meant_as_command(word: str, commands: list[str]) -> bool:
    """A slash and one word, unless that is a model's switch or a folder. /sys is more likely short for /system."""
    if (joined := re.match(r"(/\w+)[/=~\"']", word)) and joined[1] in commands and not Path(joined[1]).exists():
        return True  # The space before its argument is missing.
    if not (found := re.fullmatch(r"(/[\w-]*)[!?.,:;]*", word)) or found[1] in _MODEL_SWITCHES:
        return False
    is_abbreviation = any(command.startswith(found[1]) for command in commands)
    return is_abbreviation or not os.path.exists(found[1])  # noqa: PTH110 - Path's may raise.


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
