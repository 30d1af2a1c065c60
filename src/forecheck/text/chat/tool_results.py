"""Pairs tool results with their calls. Clients send results as they come, but most templates show only their order."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from forecheck.text.chat.messages import Message
from forecheck.text.structured.keywords import Json


@dataclass
class _Round:
    """The calls of one turn of the assistant, and the messages from there to its next calls."""

    messages: list[Message] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def in_call_order(messages: list[Message], renames: bool = False) -> list[Message]:
    """Sorts each turn's results into its calls' order. With `renames`, both get unique ids in Kimi's form."""
    ordered, count = list[Message](), 0
    for each in _split_rounds(messages):
        ordered += _sort_round(each, count if renames else None) if each.calls else each.messages
        count += len(each.calls)
    return ordered


def _split_rounds(messages: list[Message]) -> list[_Round]:
    rounds = [_Round()]
    awaited: dict[Hashable, _Round] = {}  # the round of each call that has no result yet, by the call's id
    for message in messages:
        owner = rounds[-1]
        if calls := message.get("tool_calls"):
            # Some clients send each call of a turn in a message of its own.
            if not (owner.messages and "tool_calls" in owner.messages[-1]):
                rounds.append(owner := _Round())
            owner.calls += calls
            awaited |= {_as_id(call.get("id")): owner for call in calls if _as_id(call.get("id"))}
        elif message["role"] == "tool":
            earlier = awaited.pop(_as_id(message.get("tool_call_id")), owner)
            # A result that ends the conversation stays there, since it is what the model must answer.
            if earlier is not owner and message is not messages[-1]:
                _add_late_result(earlier, message)
                continue
            owner.results.append(message)
        owner.messages.append(message)
    return rounds


def _add_late_result(earlier: _Round, result: Message) -> None:
    """Moves a late result back to its own round, since after later calls it would pass for one of theirs."""
    slot = len(earlier.messages)
    while earlier.messages[slot - 1]["role"] != "tool" and "tool_calls" not in earlier.messages[slot - 1]:
        slot -= 1
    earlier.messages.insert(slot, result)
    earlier.results.append(result)


def _sort_round(round_: _Round, first_number: int | None) -> list[Message]:
    """A round's messages, with results in call order. Unanswered calls go last, so as not to claim a result."""
    calls, results, slots = round_.calls, round_.results, _call_slots(round_.calls, round_.results)
    if first_number is not None:
        ids = [f"functions.{call['function']['name']}:{n}" for n, call in enumerate(calls, first_number)]
        calls = [call | {"id": new} for call, new in zip(calls, ids, strict=True)]
        results = [
            result | {"tool_call_id": ids[slot]} if slot < len(ids) else result
            for result, slot in zip(results, slots, strict=True)
        ]
    answered = set(slots)
    next_calls = (calls[slot] for slot in sorted(range(len(calls)), key=lambda slot: slot not in answered))
    next_results = (results[index] for index in sorted(range(len(results)), key=slots.__getitem__))

    def filled(message: Message) -> Message:
        if "tool_calls" in message:
            return message | {"tool_calls": [next(next_calls) for _ in message["tool_calls"]]}
        return next(next_results) if message["role"] == "tool" else message

    return list(map(filled, round_.messages))


def _call_slots(calls: list[Json], results: list[Message]) -> list[int]:
    """Each result's slot: the index of its call, or the number of calls for a result that has none."""
    called = [(_as_id(call.get("id")), call["function"]["name"]) for call in calls]
    answers = [
        (_as_id(each.get("tool_call_id")), _as_id(each.get("name") or each.get("tool_name"))) for each in results
    ]
    slots: dict[int, int] = {}

    def match(key: Callable[[str, str], Hashable]) -> None:
        taken, free = set(slots.values()), defaultdict[Hashable, deque[int]](deque)
        for slot, call in enumerate(called):
            if slot not in taken:
                free[key(*call)].append(slot)
        for index, answer in enumerate(answers):
            if index not in slots and key(*answer) and free[key(*answer)]:
                slots[index] = free[key(*answer)].popleft()

    match(lambda call_id, name: call_id and (call_id, name))  # Some clients give all calls the same id.
    match(lambda call_id, _: call_id)
    by_id = {call_id: slot for slot, (call_id, _) in enumerate(called) if call_id}
    # A call may have several results.
    slots = {index: by_id[call_id] for index, (call_id, _) in enumerate(answers) if call_id in by_id} | slots
    match(lambda _, name: name)
    match(lambda *_: True)
    return [slots.get(index, len(calls)) for index in range(len(results))]


def _as_id(given: object) -> str:
    return str(given) if isinstance(given, str | int) else ""
