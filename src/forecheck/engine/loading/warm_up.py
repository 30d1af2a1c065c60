"""Warms up a GPU, which loads each kernel at its first use. That can take as long as dozens of passes.

The planner would mistake the delay for the cost of rows or of the draft, and never try them again.
"""

from forecheck.backends.protocol import Row
from forecheck.backends.runner import ModelRunner
from forecheck.sampling.penalties import Penalties
from forecheck.sampling.rules import MatchRule, RejectionRule, Rule, ThresholdRule
from forecheck.sampling.sampler import Sampler, SamplingInput
from forecheck.sampling.settings import SamplingParams

# Matrix products choose their kernels by size.
_PROMPT_SIZES = (2, 8, 32, 64, 256)
_TREE_SIZES = (1, 4, 16)
_ALL_FILTERS = SamplingParams(top_k=40, top_p=0.9, min_p=0.05, repetition_penalty=1.1, logit_bias={0: 1})


def warm_up(runner: ModelRunner, sampler_class: type[Sampler], context: int) -> None:
    """Runs untimed passes of several sizes, and samples from their logits under every accept rule."""
    backend = runner.backend
    rules: list[Rule] = [
        MatchRule(SamplingParams(temperature=0), 0),
        MatchRule(_ALL_FILTERS, 0),
        RejectionRule(_ALL_FILTERS, 0),
        ThresholdRule(_ALL_FILTERS, 0, 0.5),
    ]
    samplers = [sampler_class(Penalties(rule.sampling, [0], backend.vocab_size), rule, 1) for rule in rules]
    cache = runner.kv_cache.new_sequence()
    for size in _PROMPT_SIZES:
        backend.run(cache.rows([0] * min(size, context), wants_logits=True))
    for size in _TREE_SIZES:
        rows = cache.rows([0], wants_logits=True)
        rows += [Row(0, cache.sequence, 0 if runner.supports_trees else slot, True) for slot in range(size - 1)]
        logits = backend.run(rows[:context])
        row_inputs = [SamplingInput(0, [], [0])] * len(logits)
        for sampler in samplers:
            sampler.verify(logits, row_inputs)
            sampler.propose(logits, row_inputs)
    cache.clear()
