"""What the loop and the draft model ask of the logits of a pass, wherever those lie."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from forecheck.backends.protocol import Logits, PassLogits
from forecheck.sampling.logprobs import TokenLogprob
from forecheck.sampling.penalties import Penalties
from forecheck.sampling.rules import Draw, Proposal, Rule
from forecheck.text.structured.constraint import Constraint

# How many of a draft model's best choices are worth knowing.
CHOICES = 4


class SamplingInput(NamedTuple):
    """Which token comes at one place of a tree? One row of logits answers it."""

    position: int
    path: Sequence[int]  # the guesses that lead here from the certain tokens
    guesses: Sequence[int]  # at this place, likeliest first
    draw: Draw | None = None


class SamplerOutput(NamedTuple):
    token: int
    logprob: TokenLogprob | None


class Sampler(Protocol):
    """Serves one request. Its methods take logits [rows, vocabulary], and answer None to a row that is not finite.

    They return once the pass that computes the logits is over, so a clock around the two times that pass.
    """

    def __init__(
        self, penalties: Penalties, rule: Rule, logprobs: int | None, grammar: Constraint | None = None
    ) -> None: ...

    def verify(self, logits: PassLogits, row_inputs: Sequence[SamplingInput]) -> Callable[[int], SamplerOutput | None]:
        """The target's tokens, by row. Ask for each at most once, and before the penalties record anything more."""

    def propose(self, logits: PassLogits, row_inputs: Sequence[SamplingInput]) -> Iterable[Proposal | None]:
        """A draft model's proposals. Its vocabulary may be padded differently from the target's."""

    def fetch(self, logits: PassLogits) -> Logits:
        """Brings whole rows to the CPU."""
