"""Books the time that speculation has saved over plain decoding. The planner may risk only that balance.

The unit is a plain step, or with several requests each one's share of a plain step. So a generated token is worth 1.
"""

from dataclasses import dataclass

# An account's opening credit and its income for each token bound how much slower than plain decoding it can be.
_REQUEST_CREDIT, _REQUEST_INCOME = 3.0, 0.025
_CLIENT_CREDIT, _CLIENT_INCOME = 8.0, 0.004
# A request also borrows this share of its client's savings, or else a few early misses would end its speculation.
_LENT_SHARE = 0.05
_MAX_BALANCE = 64.0  # An old gain must not excuse a long loss.
_SPEEDUP_DECAY = 0.97
_PRIOR_STEPS = 4.0  # steps for which the speedup of the client's previous request counts
# Probabilities and costs are estimates, so rows are priced as if speculation already gained this much.
_MIN_SPEEDUP = 1.2


@dataclass(slots=True)
class Account:
    balance: float = _CLIENT_CREDIT
    income: float = _CLIENT_INCOME
    speedup: float = 1.5  # of the client's latest request, for the next to start from

    def record(self, tokens: int, time: float) -> None:
        self.balance = min(self.balance + (1 + self.income) * tokens - time, _MAX_BALANCE)


class Ledger:
    """One request's two accounts, its own and its client's. The request may overdraw neither."""

    def __init__(self, client: Account) -> None:
        credit = _REQUEST_CREDIT + _LENT_SHARE * max(0, client.balance - _CLIENT_CREDIT)
        self._request, self._client = Account(credit, _REQUEST_INCOME), client
        self._recent_tokens, self._recent_time = _PRIOR_STEPS * client.speedup, _PRIOR_STEPS  # decaying sums

    @property
    def balance(self) -> float:
        return min(self._request.balance, self._client.balance)

    @property
    def speedup(self) -> float:
        return max(_MIN_SPEEDUP, self._recent_tokens / self._recent_time)

    def record(self, tokens: int, time: float) -> None:
        self._request.record(tokens, time)
        self._client.record(tokens, time)
        self._recent_tokens = _SPEEDUP_DECAY * self._recent_tokens + tokens
        self._recent_time = _SPEEDUP_DECAY * self._recent_time + time
        self._client.speedup = self.speedup
