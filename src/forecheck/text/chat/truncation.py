"""Leaves the oldest turns out of a conversation that is too long for the context.

A client sends its whole conversation each time, and each new cut costs a prefill of all that follows it. So cuts lie on
a coarse grid that is measured from the conversation's start, where later messages do not move it.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, TypeVar

from forecheck.errors import ContextLengthError

_Encoded = TypeVar("_Encoded")
# The most of the context that is kept free for the answer.
_ANSWER_SHARE = 0.25
_USUAL_CHARACTERS_PER_TOKEN = 6  # or fewer


def fit_conversation(
    messages: Sequence[Any], encode: Callable[[Sequence[Any], int], _Encoded], context: int, max_tokens: int | None
) -> tuple[Sequence[Any], _Encoded]:
    """The messages to keep, and their encoding. `encode` raises ContextLengthError for messages that fill a limit."""
    limit = min(context, context - min(max_tokens or context, int(context * _ANSWER_SHARE)) + 1)
    turns = _Turns(messages)

    @cache
    def encoded(cut: int) -> _Encoded | None:
        try:
            return encode(turns.kept(cut), limit)
        except ContextLengthError:
            return None

    # A conversation that is unlikely to fit is not tokenised whole just to learn that.
    is_whole = turns.size < _USUAL_CHARACTERS_PER_TOKEN * limit and encoded(0) is not None
    for cut in [0] if is_whole else turns.coarse_cuts(lambda cut: encoded(cut) is not None, first_guess=2 * limit):
        if (found := encoded(cut)) is not None:
            return turns.kept(cut), found
    shortest = turns.kept(turns.last_cut)  # It may take the answer's share too.
    return shortest, encode(shortest, context)


class _Turns:
    """Where a conversation may be cut. A cut is the index of the first message that stays, system messages aside.

    A turn begins with a user's message. An agent's last turn may be most of the conversation, so it can also lose its
    oldest rounds of tool calls. Sizes are in characters, since tokenising what is left out would take seconds.
    """

    def __init__(self, messages: Sequence[Any]) -> None:
        roles = [each.get("role") if isinstance(each, Mapping) else None for each in messages]
        self._messages = messages
        starts, awaits_call = [], False
        for index in reversed(range(len(roles))):
            if roles[index] in ("assistant", "tool"):
                awaits_call = roles[index] == "tool"
            elif roles[index] == "user" and not awaits_call:
                starts.append(index)
        self._last_turn = starts[0] if starts else 0
        system = [index for index, role in enumerate(roles) if role in ("system", "developer")]
        self._always_kept = sorted(system + starts[:1])
        rounds = [i for i in range(self._last_turn + 1, len(roles)) if roles[i - 1 : i + 1] == ["tool", "assistant"]]
        self._cuts = sorted({0, *starts, *rounds})
        offsets = [0, *accumulate(map(_characters, messages))]
        self._offsets, self.size = [offsets[cut] for cut in self._cuts], offsets[-1]
        self.last_cut = self._cuts[-1]

    def kept(self, cut: int) -> list[Any]:
        earlier = self._always_kept[: bisect_left(self._always_kept, cut)]
        return [*(self._messages[index] for index in earlier), *self._messages[cut:]]

    def coarse_cuts(self, fits: Callable[[int], bool], first_guess: int) -> list[int]:
        """The cuts to try, in order. They are a quarter to a half of what fits apart."""
        span = 1 << first_guess.bit_length()  # A power of two, so that the grid stays as the kind of text varies.
        while span and not fits(self._cut_at(self.size - span)):
            span //= 2
        if not span:
            return []
        while span < self.size and fits(self._cut_at(self.size - 2 * span)):
            span *= 2
        step = max(1, span // 2)
        grid = range(((self.size - 2 * span) // step + 1) * step, self.size + step, step)
        return sorted({*map(self._cut_at, grid), self._last_turn})

    def _cut_at(self, offset: int) -> int:
        return self._cuts[min(bisect_left(self._offsets, offset), len(self._cuts) - 1)]


def _characters(message: object) -> int:
    """A message's size. Its role's name stands for the template's markup."""
    return 1 + sum(len(str(value)) for value in message.values() if value) if isinstance(message, Mapping) else 1
