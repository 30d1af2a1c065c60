"""The one decode loop: plan, run, accept, commit.

A prefill chunk is a step without logits, and plain decoding is a step without guesses.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from forecheck.backends.protocol import Row
from forecheck.drafting.tree import Guess
from forecheck.engine.caches import Caches
from forecheck.engine.request import Request
from forecheck.errors import ModelError
from forecheck.sampling.sampler import Question, Verdict


@dataclass
class _Plan:
    """One request's part in a pass."""

    pending: list[int]  # certain tokens that the target has yet to read
    tree: list[Guess]  # the root and the checked guesses, one for each row of logits
    questions: list[Question]  # one for each of those too
    rows: list[Row]


def step(target: Caches, requests: Sequence[Request]) -> None:
    """Advances each request by one pass of the target."""
    plans = [_plan(request) for request in requests]
    rows = [row for plan in plans for row in plan.rows]
    bounds = pairwise(accumulate((len(plan.tree) for plan in plans), initial=0))
    with target.costs.timing(len(rows)):
        logits = target.backend.run(rows)  # [wanted rows, vocabulary]
        verdicts = [
            request.sampler.judge(logits[start:end], plan.questions) if plan.tree else None
            for request, plan, (start, end) in zip(requests, plans, bounds, strict=True)
        ]
    for request, plan, verdict_at in zip(requests, plans, verdicts, strict=True):
        request.cache.extend(plan.pending)
        if verdict_at:
            _commit(request, plan.tree[0], _accept(request, plan.tree[0], verdict_at))


def _plan(request: Request) -> _Plan:
    tokens, cache, answer = request.tokens, request.cache, request.answer
    pending = tokens[len(cache.tokens) : len(cache.tokens) + cache.prefill_rows]
    if len(cache.tokens) + len(pending) < len(tokens):
        return _Plan(pending, [], [], cache.rows(pending, wants_logits=False))

    root, guesses = Guess(tokens[-1]), []
    # The target adds a token of its own, so a guess at the last one would gain nothing.
    depth = answer.limit - answer.length - 1
    if answer.length:
        started = time.perf_counter()
        guesses = request.planner.plan(tokens, root, depth)
        request.draft_seconds += time.perf_counter() - started
        request.target_passes += 1
        request.drafted += len(guesses)
    elif depth > 0:
        request.planner.read_prompt(tokens)

    rows, root.row = cache.rows(pending, wants_logits=True), 0
    for guess in guesses:
        guess.row = len(rows) - len(pending) + 1
        rows.append(Row(guess.token, cache.sequence, _slot(guess.parent, len(tokens)), True))
    tree = [root, *guesses]
    return _Plan(pending, tree, [guess.question(len(tokens), guess.checked_children()) for guess in tree], rows)


def _accept(request: Request, root: Guess, verdict_at: Callable[[int], Verdict | None]) -> list[Guess]:
    """Writes the target's tokens for as long as a checked guess foresaw them. Returns those guesses."""
    node = root
    while True:
        assert node.row is not None
        if (verdict := verdict_at(node.row)) is None:
            raise ModelError("The model's output is not finite. Its weights or config are corrupt, or overflow f16.")
        checked = {child.token: child for child in node.checked_children()}
        request.write(verdict, checked)
        if verdict.token not in checked or request.answer.finish_reason:
            return node.branch()
        node = checked[verdict.token]


def _commit(request: Request, root: Guess, accepted: list[Guess]) -> None:
    """Brings the penalties, the target's cache and the drafters to what was accepted."""
    length = len(request.cache.tokens)
    for token in request.tokens[length:]:
        request.penalties.record(token)
    request.cache.keep_branch([guess.token for guess in accepted], [_slot(guess, length) for guess in accepted])
    if request.target_passes:
        request.planner.learn(root, accepted, request.tokens[-1])


def _slot(guess: Guess, length: int) -> int:
    """Where the target caches a checked guess that follows `length` certain tokens."""
    assert guess.row is not None
    return length - 1 + guess.row
