"""The one decode loop: plan, run, accept, commit.

A prefill chunk is a step without logits, and plain decoding is a step without guesses.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from forecheck.backends.cached_text import PREFILL_ROWS
from forecheck.backends.protocol import Backend, Logits, Row
from forecheck.drafting.tree import Guess
from forecheck.engine.request import Request
from forecheck.errors import ModelError


@dataclass
class _Plan:
    """One request's part in a pass."""

    pending: list[int]  # certain tokens that the target has yet to read
    tree: list[Guess]  # the root and the checked guesses, one for each row of logits
    rows: list[Row]


def step(target: Backend, requests: Sequence[Request]) -> None:
    """Advances each request by one pass of the target."""
    plans = [_plan(request) for request in requests]
    logits = target.run([row for plan in plans for row in plan.rows])  # [wanted rows, vocabulary]
    for request, plan in zip(requests, plans, strict=True):
        request.cache.extend(plan.pending)
        if plan.tree:
            _commit(request, plan.tree[0], _accept(request, plan.tree[0], logits))
            logits = logits[len(plan.tree) :]


def _plan(request: Request) -> _Plan:
    tokens, cache, answer = request.tokens, request.cache, request.answer
    pending = tokens[len(cache.tokens) : len(cache.tokens) + PREFILL_ROWS]
    if len(cache.tokens) + len(pending) < len(tokens):
        return _Plan(pending, [], cache.rows(pending, wants_logits=False))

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
    return _Plan(pending, [root, *guesses], rows)


def _accept(request: Request, root: Guess, logits: Logits) -> list[Guess]:
    """Writes the target's tokens for as long as a checked guess foresaw them. Returns those guesses."""
    node = root
    while True:
        row = logits[node.row]
        scores = request.penalties.apply(row)
        if not math.isfinite(scores.max()):
            raise ModelError("The model's output is not finite. Its weights or its config.json are corrupt.")
        checked = {child.token: child for child in node.checked_children()}
        token = request.rule.choose(scores, len(request.tokens), list(checked), node.draw)
        request.write(token, row, checked)
        if token not in checked or request.answer.finish_reason:
            return node.branch()
        node = checked[token]


def _commit(request: Request, root: Guess, accepted: list[Guess]) -> None:
    """Rolls the target's cache and the drafters back to what was accepted."""
    length = len(request.cache.tokens)
    request.cache.keep_branch([guess.token for guess in accepted], [_slot(guess, length) for guess in accepted])
    if request.target_passes:
        request.planner.learn(root, accepted, request.tokens[-1])


def _slot(guess: Guess, length: int) -> int:
    """Where the target caches a checked guess that follows `length` certain tokens."""
    assert guess.row is not None
    return length - 1 + guess.row
