"""A wrongly wired head still gives exact text, so its own logits are compared with a reference's."""

import numpy as np
import pytest

from forecheck import Engine
from support.heads import HEADS
from support.scripts import fix_costs, outcome

PROMPT = [int(token) for token in np.random.default_rng(0).integers(4, 260, 150)]
OPTIONS = {"temperature": 0, "ignore_eos": True, "logprobs": 1}
every_head = pytest.mark.parametrize("name", HEADS)


def assert_as_reference(pair, text, proposals):
    assert proposals
    for length, guesses, logits in proposals:
        np.testing.assert_allclose(
            logits, pair.logits(text[:length], guesses), atol=0.06, err_msg=f"{length} {guesses}"
        )
    proposals.clear()


@every_head
def test_discarded_shows_the_references_chain(pair_of, proposed, name):
    pair = pair_of(name)
    chunks = list(
        Engine(pair.model, pair.draft, weights="f32").stream(PROMPT[:5], speculation=3, max_tokens=7, **OPTIONS)
    )
    text = PROMPT[:5] + [chunk.token_id for chunk in chunks]
    chain = []
    for _ in range(3):
        chain.append(int(pair.logits(text[:6], chain).argmax()))
    assert list(chunks[1].discarded) == chain
    assert_as_reference(pair, text, proposed)


@every_head
def test_trees_after_accepted_branches_and_in_a_second_turn(pair_of, proposed, name):
    pair = pair_of(name)
    engine = fix_costs(Engine(pair.model, pair.draft, weights="f32", shared_lookup=False), row=0, draft=0.001)
    # Among so few tokens even a random head is often right, in any of its branches.
    options = OPTIONS | {"logit_bias": dict.fromkeys([21, 23, 25], 100), "max_tokens": 14, "temperature": 4, "seed": 1}
    first = engine.generate(PROMPT, **options)
    assert 0 < sum(first.stats.accepted_by["model"]) < first.stats.drafted
    assert any(len(guesses) > 1 for _, guesses, _ in proposed)
    proposed[:] = proposed[:: len(proposed) // 8]
    assert_as_reference(pair, PROMPT + first.token_ids, proposed)
    for follow_up in ([*PROMPT, *first.token_ids, 30, 31], [*PROMPT, 40]):
        second = engine.generate(follow_up, **OPTIONS, max_tokens=4, speculation=2)
        assert second.stats.cached_tokens >= len(follow_up) - 3
        assert_as_reference(pair, follow_up + second.token_ids, proposed)
    assert outcome(first) == outcome(
        Engine(pair.model, None, weights="f32").generate(PROMPT, **options, speculation="off")
    )
