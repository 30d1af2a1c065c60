"""The logic behind `Engine.chat`, and behind a batch that returns its errors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from forecheck import checks
from forecheck.engine.decoding.request import Request
from forecheck.engine.decoding.request_builder import RequestBuilder
from forecheck.engine.results import Result
from forecheck.engine.scheduling.readers import read_results_or_errors
from forecheck.engine.scheduling.scheduler import Scheduler
from forecheck.errors import ForecheckError, OptionError, PromptError
from forecheck.text.prompts import Prompt

Messages = Sequence[Mapping[str, Any]]


def conversation(given: str | Messages, system: str | None) -> Messages:
    """A new list of messages, in which a string is the user's and `system` comes first."""
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not (isinstance(messages, list | tuple) and messages and all(isinstance(each, Mapping) for each in messages)):
        raise PromptError(f"chat takes a string or a list of messages, not {given!r:.80}.")
    if system is None:
        return list(messages)
    if not isinstance(system, str):
        raise checks.invalid_value("system", "a string", system)
    if messages[0].get("role") in ("system", "developer"):
        raise OptionError("The conversation has a system message already, so leave system out.", param="system")
    return [{"role": "system", "content": system}, *messages]


def results_or_errors(
    scheduler: Scheduler, builder: RequestBuilder, prompts: Iterable[Prompt]
) -> list[Result | ForecheckError]:
    def request_or_error(prompt: Prompt) -> Request | ForecheckError:
        try:
            return builder.build(builder.prepare([prompt])[0])
        except OptionError:  # The options are those of every prompt.
            raise
        except ForecheckError as error:
            return error

    opened = list(map(request_or_error, prompts))
    answers = iter(read_results_or_errors(scheduler, [each for each in opened if isinstance(each, Request)]))
    return [next(answers) if isinstance(each, Request) else each for each in opened]
