"""Ways to restate a conversation for a template that would refuse or drop some of it. None loses any text."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from itertools import groupby, takewhile
from typing import Any

from forecheck.errors import PromptError
from forecheck.text.chat.messages import THOUGHT_WAS_PART, Message
from forecheck.text.structured.markup import END_RESULT, RESULT, CallFormat

Messages = list[Message]
Repair = Callable[[Messages], Messages]

# Where turns must alternate, and the conversation lacks one. Some templates refuse an empty one.
_FILLERS = {"assistant": "Noted.", "user": "Go on."}


def developer_as_system(messages: Messages) -> Messages:
    return [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]


def one_system_message(messages: Messages) -> Messages:
    count = _leading_system(messages)
    return [_merged(messages[:count]), *messages[count:]] if count > 1 else messages


def others_as_user(messages: Messages) -> Messages:
    """A later system message stays where it is, so that the prompt before it is still in the cache."""
    count, kept = _leading_system(messages), ("user", "assistant", "tool")
    return messages[:count] + [each if each["role"] in kept else each | {"role": "user"} for each in messages[count:]]


def system_in_user(messages: Messages, place: int) -> Messages:
    """`place` is that of the message among the user's."""
    system, rest = messages[: (count := _leading_system(messages))], messages[count:]
    users = [index for index, each in enumerate(rest) if each["role"] == "user"]
    if not system or not users:
        return [each | {"role": "user"} for each in system] + rest
    index = users[place]
    return [*rest[:index], _merged([*system, rest[index]]) | {"role": "user"}, *rest[index + 1 :]]


def with_ids(messages: Messages) -> Messages:
    """Mistral's templates want nine letters or digits. An id always gives the same ones, for the cache's sake."""
    restated, unanswered = Messages(), list[Any]()
    for number, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            calls = [call | {"id": _short_id(call.get("id") or (number, i))} for i, call in enumerate(calls)]
            message, unanswered = message | {"tool_calls": calls}, list(calls)
        elif message["role"] == "tool":
            own = _short_id(message.get("tool_call_id") or number)
            call = next((call for call in unanswered if call["id"] == own), unanswered[0] if unanswered else None)
            unanswered = [other for other in unanswered if other is not call]
            named = {"tool_call_id": call["id"], "name": call["function"]["name"]} if call else {"tool_call_id": own}
            message = message | named
        restated.append(message)
    return restated


def one_call_each(messages: Messages) -> Messages:
    """Each is followed by its result, which some templates ascribe to the latest call."""
    restated, rest = Messages(), messages[::-1]
    while rest:
        message = rest.pop()
        if len(calls := message.get("tool_calls", ())) < 2:
            restated.append(message)
            continue
        results = Messages()
        while rest and rest[-1]["role"] == "tool":
            results.append(rest.pop())
        for index, call in enumerate(calls):
            restated += [(message if index == 0 else _said("")) | {"tool_calls": [call]}, *results[index : index + 1]]
        restated += results[len(calls) :]
    return restated


def results_after_calls(messages: Messages) -> Messages:
    """What the user said between a turn's calls and their results comes after the results."""
    restated, held, awaited = Messages(), Messages(), 0
    for message in messages:
        if message["role"] == "assistant" or not awaited:
            restated += [*held, message]
            held, awaited = [], len(message.get("tool_calls", ()))
        elif message["role"] == "tool":
            restated.append(message)
            awaited -= 1
        else:
            held.append(message)
    return restated + held


def with_empty_thoughts(messages: Messages) -> Messages:
    return [{"reasoning_content": ""} | each if each["role"] == "assistant" else each for each in messages]


def text_before_calls(messages: Messages) -> Messages:
    """The text beside calls becomes a message of its own."""
    restated = Messages()
    for message in messages:
        text = "tool_calls" in message and message["content"]
        restated += [_said(text), message | {"content": ""}] if text else [message]
    return restated


def null_beside_calls(messages: Messages) -> Messages:
    """For a template that writes calls only where the content is null."""
    return [each | {"content": each["content"] or None} if "tool_calls" in each else each for each in messages]


def arguments_as_objects(messages: Messages) -> Messages:
    """A limit may have cut the model's own call short."""
    return _with_arguments(messages, lambda given: {"arguments": given} if isinstance(given, str) else given)


def arguments_as_text(messages: Messages) -> Messages:
    return _with_arguments(messages, lambda given: given if isinstance(given, str) else to_json(given))


def calls_as_text(messages: Messages, form: CallFormat) -> Messages:
    restated = Messages()
    for message in map(dict, messages):
        if functions := [call["function"] for call in message.pop("tool_calls", ())]:
            to_json(functions)
            calls = form.write([(function["name"], function["arguments"]) for function in functions])
            message["content"] = "\n".join(filter(None, [message["content"], calls]))
        restated.append(message)
    return restated


def stray_results_as_user(messages: Messages) -> Messages:
    """A client that shortens a conversation may cut it between a call and its result."""
    restated = Messages()
    for role, run in _runs(messages):
        is_stray = role == "tool" and not (restated and restated[-1].get("tool_calls"))
        restated += results_as_user(run) if is_stray else run
    return restated


def results_as_user(messages: Messages) -> Messages:
    restated = Messages()
    for role, run in _runs(messages):
        texts = (f"{RESULT}\n{each['content']}\n{END_RESULT}" for each in run)
        restated += [{"role": "user", "content": "\n".join(texts)}] if role == "tool" else run
    return restated


def alternating(messages: Messages) -> Messages:
    """The user begins, and is answered in words before speaking again."""
    count = _leading_system(messages)
    spoken = [each for each in messages[count:] if each["role"] != "assistant" or _says_something(each)]
    restated = messages[:count]
    if not spoken or spoken[0]["role"] != "user":
        restated.append({"role": "user", "content": _FILLERS["user"]})
    # Text is not merged with calls, beside which some templates leave it out.
    for (role, has_calls), run in groupby(spoken, lambda each: (each["role"], "tool_calls" in each)):
        before = restated[-1] if restated else {"role": "system"}
        if role == "user" and (before["role"] == "tool" or "tool_calls" in before):
            restated.append(_said(_FILLERS["assistant"]))
        elif has_calls and before["role"] == "assistant" and "tool_calls" not in before:
            restated.append({"role": "user", "content": _FILLERS["user"]})
        own = list(run)
        restated += own if role == "tool" or has_calls else [_merged(own)]
    return restated


def to_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as cause:
        raise PromptError(f"A tool call's arguments cannot be written as JSON: {cause}.") from None


def _runs(messages: Messages) -> list[tuple[str, Messages]]:
    return [(role, list(run)) for role, run in groupby(messages, lambda message: message["role"])]


def _says_something(message: Message) -> bool:
    return bool(message["content"] or message.get("tool_calls") or message.get(THOUGHT_WAS_PART))


def _said(text: str) -> Message:
    return {"role": "assistant", "content": text}


def _leading_system(messages: Messages) -> int:
    return len(list(takewhile(lambda message: message["role"] in ("system", "developer"), messages)))


def _merged(messages: Messages) -> Message:
    if len(messages) == 1:
        return messages[0]
    merged = {key: value for message in reversed(messages) for key, value in message.items()}
    for key in merged.keys() & {"content", "reasoning_content", "thinking"}:
        merged[key] = "\n\n".join(str(message[key]) for message in messages if message.get(key))
    return merged


def _short_id(given: object) -> str:
    if isinstance(given, str) and re.fullmatch("[A-Za-z0-9]{9}", given):
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


def _with_arguments(messages: Messages, change: Callable[[Any], Any]) -> Messages:
    def changed(calls: list[Any]) -> Iterator[Any]:
        for call in calls:
            yield call | {"function": call["function"] | {"arguments": change(call["function"]["arguments"])}}

    return [
        each | {"tool_calls": list(changed(each["tool_calls"]))} if "tool_calls" in each else each for each in messages
    ]
