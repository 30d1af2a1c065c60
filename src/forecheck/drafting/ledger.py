"""The time that speculation has saved against plain decoding, which is all that it may risk.

Time counts in plain steps, or with several requests in each one's share of a plain step. So a token is worth 1.
"""

from dataclasses import dataclass

# What each account starts with, and gains with each token, bounds how much slower than plain decoding it can be.
_REQUEST_CREDIT, _REQUEST_INCOME = 3.0, 0.025
_CLIENT_CREDIT, _CLIENT_INCOME = 8.0, 0.004
# A request also gets this share of what its client has saved, since a few early misses would cost it all its gain.
_LENT_SHARE = 0.05
_MOST_SAVED = 64.0  # An old gain must not excuse a long loss.
_FADING = 0.97
_START = 4.0  # steps that the last request counts for
# AcceptanceEstimator and costs are estimates, so a guess that would barely pay is not worth the risk.
_LEAST_SPEEDUP = 1.2


@dataclass(slots=True)
class Account:
    balance: float = _CLIENT_CREDIT
    income: float = _CLIENT_INCOME
    speedup: float = 1.5  # that the latest request had, for the next to start from

    def record(self, tokens: int, time: float) -> None:
        self.balance = min(self.balance + (1 + self.income) * tokens - time, _MOST_SAVED)


class Ledger:
    """One request's. It may overdraw neither its own account nor its client's."""

    def __init__(self, client: Account) -> None:
        credit = _REQUEST_CREDIT + _LENT_SHARE * max(0, client.balance - _CLIENT_CREDIT)
        self._own, self._client = Account(credit, _REQUEST_INCOME), client
        self._tokens, self._time = _START * client.speedup, _START  # lately

    @property
    def balance(self) -> float:
        return min(self._own.balance, self._client.balance)

    @property
    def speedup(self) -> float:
        return max(_LEAST_SPEEDUP, self._tokens / self._time)

    def record(self, tokens: int, time: float) -> None:
        self._own.record(tokens, time)
        self._client.record(tokens, time)
        self._tokens, self._time = _FADING * self._tokens + tokens, _FADING * self._time + time
        self._client.speedup = self.speedup
