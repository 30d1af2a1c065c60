"""A GPU loads each kernel at its first use, which can take as long as dozens of passes.

The planner would take that for the cost of rows or of the draft, and then never try them again to learn better.
"""

from forecheck.backends.protocol import Row
from forecheck.backends.runner import ModelRunner
from forecheck.sampling.penalties import Penalties
from forecheck.sampling.rules import MatchRule, RejectionRule, Rule, ThresholdRule
from forecheck.sampling.sampler import Sampler, SamplingInput
from forecheck.sampling.settings import SamplingParams

# Matrix products choose their kernels by size.
_PROMPTS = (2, 8, 32, 64, 256)
_TREES = (1, 4, 16)
_SHAPED = SamplingParams(top_k=40, top_p=0.9, min_p=0.05, repetition_penalty=1.1, logit_bias={0: 1})


def warm_up(runner: ModelRunner, sampler: type[Sampler], context: int) -> None:
    """Runs untimed passes of several sizes, and reads their logits under every rule."""
    backend = runner.backend
    rules: list[Rule] = [
        MatchRule(SamplingParams(temperature=0), 0),
        MatchRule(_SHAPED, 0),
        RejectionRule(_SHAPED, 0),
        ThresholdRule(_SHAPED, 0, 0.5),
    ]
    readers = [sampler(Penalties(rule.sampling, [0], backend.vocab_size), rule, 1) for rule in rules]
    cache = runner.kv_cache.new_sequence()
    for size in _PROMPTS:
        backend.run(cache.rows([0] * min(size, context), wants_logits=True))
    for size in _TREES:
        rows = cache.rows([0], wants_logits=True)
        rows += [Row(0, cache.sequence, 0 if runner.supports_trees else slot, True) for slot in range(size - 1)]
        logits = backend.run(rows[:context])
        row_inputs = [SamplingInput(0, [], [0])] * len(logits)
        for reader in readers:
            reader.verify(logits, row_inputs)
            reader.propose(logits, row_inputs)
    cache.clear()
