"""Ways to rewrite a conversation for a template that would refuse or drop some of it. No repair loses any text."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from itertools import groupby, takewhile
from typing import Any

from forecheck.errors import PromptError
from forecheck.text.chat.messages import REASONING_WAS_PART, Message
from forecheck.text.structured.markup import END_RESULT, RESULT, CallFormat

Messages = list[Message]
Repair = Callable[[Messages], Messages]

# Inserted where roles must alternate and a turn is missing. Some templates refuse an empty turn.
_FILLERS = {"assistant": "Noted.", "user": "Go on."}


def developer_as_system(messages: Messages) -> Messages:
    return [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]


def merge_system_messages(messages: Messages) -> Messages:
    count = _count_leading_system(messages)
    return [_merged(messages[:count]), *messages[count:]] if count > 1 else messages


def other_roles_as_user(messages: Messages) -> Messages:
    """Gives the user's role to late system messages and unknown roles. They do not move, so the cache stays valid."""
    count, kept = _count_leading_system(messages), ("user", "assistant", "tool")
    return messages[:count] + [each if each["role"] in kept else each | {"role": "user"} for each in messages[count:]]


def system_in_user(messages: Messages, position: int) -> Messages:
    """Merges the leading system messages into a user message. `position` indexes the user's messages."""
    system, rest = messages[: (count := _count_leading_system(messages))], messages[count:]
    users = [index for index, each in enumerate(rest) if each["role"] == "user"]
    if not system or not users:
        return [each | {"role": "user"} for each in system] + rest
    index = users[position]
    return [*rest[:index], _merged([*system, rest[index]]) | {"role": "user"}, *rest[index + 1 :]]


def with_short_ids(messages: Messages) -> Messages:
    """Gives calls the nine-character ids that Mistral's templates want, deterministically for the prefix cache."""
    repaired, unanswered = Messages(), list[Any]()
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
        repaired.append(message)
    return repaired


def one_call_per_message(messages: Messages) -> Messages:
    """Gives each call its own message, followed by its result, which some templates ascribe to the latest call."""
    repaired, rest = Messages(), messages[::-1]
    while rest:
        message = rest.pop()
        if len(calls := message.get("tool_calls", ())) < 2:
            repaired.append(message)
            continue
        results = Messages()
        while rest and rest[-1]["role"] == "tool":
            results.append(rest.pop())
        for index, call in enumerate(calls):
            turn = (message if index == 0 else _assistant("")) | {"tool_calls": [call]}
            repaired += [turn, *results[index : index + 1]]
        repaired += results[len(calls) :]
    return repaired


def results_after_calls(messages: Messages) -> Messages:
    """Moves what the user said between a turn's calls and their results to after the results."""
    repaired, held, awaited = Messages(), Messages(), 0
    for message in messages:
        if message["role"] == "assistant" or not awaited:
            repaired += [*held, message]
            held, awaited = [], len(message.get("tool_calls", ()))
        elif message["role"] == "tool":
            repaired.append(message)
            awaited -= 1
        else:
            held.append(message)
    return repaired + held


def with_empty_reasoning(messages: Messages) -> Messages:
    return [{"reasoning_content": ""} | each if each["role"] == "assistant" else each for each in messages]


def split_text_from_calls(messages: Messages) -> Messages:
    repaired = Messages()
    for message in messages:
        text = "tool_calls" in message and message["content"]
        repaired += [_assistant(text), message | {"content": ""}] if text else [message]
    return repaired


def with_null_content(messages: Messages) -> Messages:
    """Sets empty content beside calls to None, since some templates write calls only then."""
    return [each | {"content": each["content"] or None} if "tool_calls" in each else each for each in messages]


def arguments_as_objects(messages: Messages) -> Messages:
    """Wraps arguments that are still text in an object. A token limit may have cut the model's own call short."""
    return _with_arguments(messages, lambda given: {"arguments": given} if isinstance(given, str) else given)


def arguments_as_text(messages: Messages) -> Messages:
    return _with_arguments(messages, lambda given: given if isinstance(given, str) else to_json(given))


def calls_as_text(messages: Messages, form: CallFormat) -> Messages:
    repaired = Messages()
    for message in map(dict, messages):
        if functions := [call["function"] for call in message.pop("tool_calls", ())]:
            to_json(functions)
            calls = form.write([(function["name"], function["arguments"]) for function in functions])
            message["content"] = "\n".join(filter(None, [message["content"], calls]))
        repaired.append(message)
    return repaired


def stray_results_as_user(messages: Messages) -> Messages:
    """Turns results that follow no call into user messages. A client that trims its history may leave such results."""
    repaired = Messages()
    for role, run in _group_by_role(messages):
        is_stray = role == "tool" and not (repaired and repaired[-1].get("tool_calls"))
        repaired += results_as_user(run) if is_stray else run
    return repaired


def results_as_user(messages: Messages) -> Messages:
    repaired = Messages()
    for role, run in _group_by_role(messages):
        texts = (f"{RESULT}\n{each['content']}\n{END_RESULT}" for each in run)
        repaired += [{"role": "user", "content": "\n".join(texts)}] if role == "tool" else run
    return repaired


def alternate_roles(messages: Messages) -> Messages:
    """Merges and inserts messages so that the user begins, and is answered in words before speaking again."""
    count = _count_leading_system(messages)
    spoken = [each for each in messages[count:] if each["role"] != "assistant" or _has_content(each)]
    repaired = messages[:count]
    if not spoken or spoken[0]["role"] != "user":
        repaired.append({"role": "user", "content": _FILLERS["user"]})
    # Text is not merged with calls, beside which some templates leave it out.
    for (role, has_calls), run in groupby(spoken, lambda each: (each["role"], "tool_calls" in each)):
        before = repaired[-1] if repaired else {"role": "system"}
        if role == "user" and (before["role"] == "tool" or "tool_calls" in before):
            repaired.append(_assistant(_FILLERS["assistant"]))
        elif has_calls and before["role"] == "assistant" and "tool_calls" not in before:
            repaired.append({"role": "user", "content": _FILLERS["user"]})
        own = list(run)
        repaired += own if role == "tool" or has_calls else [_merged(own)]
    return repaired


def to_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as cause:
        raise PromptError(f"A tool call's arguments cannot be written as JSON: {cause}.") from None


def _group_by_role(messages: Messages) -> list[tuple[str, Messages]]:
    return [(role, list(run)) for role, run in groupby(messages, lambda message: message["role"])]


def _has_content(message: Message) -> bool:
    return bool(message["content"] or message.get("tool_calls") or message.get(REASONING_WAS_PART))


def _assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def _count_leading_system(messages: Messages) -> int:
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
