"""The interface through which the decode loop and the proposers sample from logits, on the CPU or on a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from forecheck.backends.protocol import Logits, PassLogits
from forecheck.sampling.logprobs import TokenLogprob
from forecheck.sampling.penalties import Penalties
from forecheck.sampling.rules import Draw, Proposal, Rule
from forecheck.text.structured.constraint import GrammarConstraint

# How many of a draft model's best choices are added below one node.
NUM_TOP_CHOICES = 4


class SamplingInput(NamedTuple):
    """What a sampler needs, beside one row of logits, to choose the token after one node of a draft tree."""

    position: int  # of the token to choose, counted from the start of the prompt
    path: Sequence[int]  # the draft tokens from below the root down to the node
    draft_tokens: Sequence[int]  # the node's children; for `verify`, the likeliest first
    draw: Draw | None = None


class SamplerOutput(NamedTuple):
    token: int
    logprob: TokenLogprob | None


@dataclass
class Sampler(ABC):
    """Samples for one request. The methods take logits [rows, vocabulary], and give None for a non-finite row.

    Each method waits for the pass that computes the logits, so a clock around both calls times that pass on a GPU too.
    """

    penalties: Penalties
    rule: Rule
    num_logprobs: int | None  # how many top tokens to list with each token; None for no logprobs
    grammar: GrammarConstraint | None = None

    @abstractmethod
    def verify(self, logits: PassLogits, row_inputs: Sequence[SamplingInput]) -> Callable[[int], SamplerOutput | None]:
        """A function from a row to the target's token. Call it once a row at most, before the penalties record more."""

    @abstractmethod
    def propose(self, logits: PassLogits, row_inputs: Sequence[SamplingInput]) -> Iterable[Proposal | None]:
        """A proposal for each row of a draft model's logits, whose vocabulary may be padded unlike the target's."""

    @abstractmethod
    def fetch(self, logits: PassLogits) -> Logits:
        """Copies whole rows of logits to the CPU."""
