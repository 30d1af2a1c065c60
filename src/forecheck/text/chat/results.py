"""Pairs tool results with their calls. Clients send results as they come, but most templates show only their order."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from forecheck.text.chat.messages import Message
from forecheck.text.structured.schemas import Json


@dataclass
class _Round:
    """The calls of one turn of the assistant, and the messages from there to its next calls."""

    messages: list[Message] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def in_call_order(messages: list[Message], renames: bool = False) -> list[Message]:
    """With `renames`, each call and its results get an id that no other has, in Kimi's form."""
    ordered, count = list[Message](), 0
    for each in _rounds(messages):
        ordered += _ordered(each, count if renames else None) if each.calls else each.messages
        count += len(each.calls)
    return ordered


def _rounds(messages: list[Message]) -> list[_Round]:
    rounds = [_Round()]
    awaited: dict[Hashable, _Round] = {}  # by the id of a call that has no result yet
    for message in messages:
        owner = rounds[-1]
        if calls := message.get("tool_calls"):
            # Some clients send each call of a turn in a message of its own.
            if not (owner.messages and "tool_calls" in owner.messages[-1]):
                rounds.append(owner := _Round())
            owner.calls += calls
            awaited |= {_id(call.get("id")): owner for call in calls if _id(call.get("id"))}
        elif message["role"] == "tool":
            earlier = awaited.pop(_id(message.get("tool_call_id")), owner)
            # A result that ends the conversation stays there, since it is what the model must answer.
            if earlier is not owner and message is not messages[-1]:
                _add_late(earlier, message)
                continue
            owner.results.append(message)
        owner.messages.append(message)
    return rounds


def _add_late(earlier: _Round, result: Message) -> None:
    """A result that came after later calls would pass for one of theirs."""
    place = len(earlier.messages)
    while earlier.messages[place - 1]["role"] != "tool" and "tool_calls" not in earlier.messages[place - 1]:
        place -= 1
    earlier.messages.insert(place, result)
    earlier.results.append(result)


def _ordered(own: _Round, first_number: int | None) -> list[Message]:
    """Results change places only with each other. Calls without a result go last, so as not to claim another's."""
    calls, results, places = own.calls, own.results, _places(own.calls, own.results)
    if first_number is not None:
        ids = [f"functions.{call['function']['name']}:{n}" for n, call in enumerate(calls, first_number)]
        calls = [call | {"id": new} for call, new in zip(calls, ids, strict=True)]
        results = [
            result | {"tool_call_id": ids[place]} if place < len(ids) else result
            for result, place in zip(results, places, strict=True)
        ]
    answered = set(places)
    next_calls = (calls[place] for place in sorted(range(len(calls)), key=lambda place: place not in answered))
    next_results = (results[index] for index in sorted(range(len(results)), key=places.__getitem__))

    def filled(message: Message) -> Message:
        if "tool_calls" in message:
            return message | {"tool_calls": [next(next_calls) for _ in message["tool_calls"]]}
        return next(next_results) if message["role"] == "tool" else message

    return list(map(filled, own.messages))


def _places(calls: list[Json], results: list[Message]) -> list[int]:
    """For each result, the index of its call, or the number of calls if it has none."""
    called = [(_id(call.get("id")), call["function"]["name"]) for call in calls]
    answers = [(_id(each.get("tool_call_id")), _id(each.get("name") or each.get("tool_name"))) for each in results]
    places: dict[int, int] = {}

    def match(key: Callable[[str, str], Hashable]) -> None:
        taken, free = set(places.values()), defaultdict[Hashable, deque[int]](deque)
        for place, call in enumerate(called):
            if place not in taken:
                free[key(*call)].append(place)
        for index, answer in enumerate(answers):
            if index not in places and key(*answer) and free[key(*answer)]:
                places[index] = free[key(*answer)].popleft()

    match(lambda call_id, name: call_id and (call_id, name))  # Some clients give all calls the same id.
    match(lambda call_id, _: call_id)
    by_id = {call_id: place for place, (call_id, _) in enumerate(called) if call_id}
    # A call may have several results.
    places = {index: by_id[call_id] for index, (call_id, _) in enumerate(answers) if call_id in by_id} | places
    match(lambda _, name: name)
    match(lambda *_: True)
    return [places.get(index, len(calls)) for index in range(len(results))]


def _id(given: object) -> str:
    return str(given) if isinstance(given, str | int) else ""
