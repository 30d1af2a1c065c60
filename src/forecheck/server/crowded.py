"""Refuses a conversation of too many messages for the context, before a route spends seconds on their fields."""

from itertools import groupby
from operator import itemgetter

from forecheck import ContextLengthError, PromptError
from forecheck.server import limits
from forecheck.server.body import Json
from forecheck.server.exchange import encode
from forecheck.server.served import Served

# Checking the fields of this many messages takes a tenth of a second.
MANY_MESSAGES = 4096


def refuse_crowded(served: Served, body: Json, only_counts: bool) -> None:
    """Tries the shortest conversation that any route could make of the messages, which has only their text.

    A route that `only_counts` takes a prompt that does not fit, up to a size.
    """
    messages = body.get("messages") or body.get("input")
    if not isinstance(messages, list) or len(messages) <= MANY_MESSAGES or not served.loaded:
        return
    if only_counts and len(encode(messages)) <= limits.COUNTED_BYTES:
        return
    spoken = ((each.get("role") == "assistant", _text_of(each)) for each in messages if isinstance(each, dict))
    # Some routes join neighbours of one role, and a template may leave out most of an answer as its thought.
    answer = {"role": "assistant", "content": "a"}
    shortest = [
        answer if is_answer else {"role": "user", "content": "\n\n".join(text for _, text in run)}
        for is_answer, run in groupby(filter(itemgetter(1), spoken), itemgetter(0))
    ]
    try:
        served.engine.encode(shortest, must_fit=True)
    except ContextLengthError as error:
        raise ContextLengthError(str(error), error.prompt_tokens, error.context, is_lower_bound=True) from None
    except PromptError:
        return  # The route finds what else is wrong, and says it in its own terms.


def _text_of(message: Json) -> str:
    content = message.get("content") or message.get("output")
    parts = content if isinstance(content, list) else [{"text": content}]
    return "".join(part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str))
