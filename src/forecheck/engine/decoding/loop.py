"""The one decode loop: plan, run, accept, commit.

A prefill chunk is a step without logits, and plain decoding is a step without guesses.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from forecheck.backends.costs import CostTable
from forecheck.backends.protocol import PassLogits, Row
from forecheck.backends.runner import ModelRunner
from forecheck.drafting import planner
from forecheck.drafting.budget import RowBudget, is_crowded
from forecheck.drafting.draft_token import DraftToken
from forecheck.drafting.proposers.base import TargetOutput
from forecheck.drafting.tree import DraftTree
from forecheck.engine.decoding.request import Request
from forecheck.errors import ModelError
from forecheck.sampling.logprobs import token_logprob
from forecheck.sampling.sampler import SamplerOutput

# How many tokens of a prompt a draft model reads for each of the target's.
_DRAFT_LEAD = 4
# The most logits of a prompt in one pass, which bounds their memory.
_SCORED_LOGITS = 1 << 23
_NOT_FINITE = "The model's output is not finite. Its weights or config are corrupt, or overflow f16."

_OutputAt = Callable[[int], SamplerOutput | None]  # by row


@dataclass
class _Plan:
    """One request's part in a pass. Its logits are those of `scored`, and then those of `tree`."""

    request: Request
    pending: list[int]  # certain tokens that the target has yet to read
    scored: list[int]  # tokens of the prompt whose logprobs are wanted
    draft_prefill_budget: int  # tokens of the prompt that a draft model may read meanwhile
    tree: list[DraftToken]  # the root and the checked guesses
    draft: DraftTree | None = None  # all that was proposed, if the request is past its first token
    written: int = 0  # tokens


def step(target: ModelRunner, requests: Sequence[Request], prefill_rows: int) -> None:
    """Advances the requests by one pass of the target. Prompts get the `prefill_rows` in the order given.

    If this raises, no request has changed, except in its caches. A later fault becomes one request's `error`.
    """
    started = time.perf_counter()
    plans = _plan_reading(target, requests, prefill_rows)
    table = target.costs.table(len(plan.request.cache.tokens) for plan in plans)
    budget, drafting_seconds = _plan_guesses(table, plans)
    parts = list(map(_rows, plans))
    results, reading_started = _run(target, plans, parts), time.perf_counter()
    planner.read(
        {
            plan.request.planner: TargetOutput(share[len(plan.scored) :][: len(plan.tree)], plan.draft_prefill_budget)
            for plan, share, _ in results
        }
    )
    drafting_seconds += time.perf_counter() - reading_started
    for plan, share, output_at in results:
        try:
            _score_prompt(plan, share)
            plan.request.cache.extend(plan.pending)
            if output_at:
                _commit(plan, _accept(plan, output_at))
        except BaseException as error:
            plan.request.error = error
    if rows := sum(map(len, parts)):  # Drafts have tables of their own.
        table.record(rows, time.perf_counter() - started - drafting_seconds)
    if budget:
        budget.settle({plan.draft: (len(plan.tree) - 1, plan.written) for plan in plans if plan.draft})


def _run(
    target: ModelRunner, plans: Sequence[_Plan], parts: Sequence[list[Row]]
) -> list[tuple[_Plan, PassLogits, _OutputAt | None]]:
    """Each plan's logits, and the tokens that follow its rows."""
    if not (rows := [row for part in parts for row in part]):
        return [(plan, np.empty((0, 0), np.float32), None) for plan in plans]
    results, end = [], 0
    logits = target.backend.run(rows)  # [wanted rows, vocabulary]
    for plan, part in zip(plans, parts, strict=True):
        share = logits[end : (end := end + sum(row.wants_logits for row in part))]
        results.append((plan, share, _verify(plan, share)))
    return results


def _plan_reading(target: ModelRunner, requests: Sequence[Request], room: int) -> list[_Plan]:
    plans, crowded = [], False
    if any(request.is_prefilling for request in requests):
        crowded = is_crowded(target.costs.table(len(request.tokens) for request in requests), len(requests))
    scored_room = max(1, _SCORED_LOGITS // target.backend.vocab_size)
    for request in requests:
        count, draft_prefill_budget = request.num_uncomputed_tokens, 0
        if request.is_prefilling:
            count, draft_prefill_budget = _share_prefill(request, room, crowded, scored_room)
            scored_room -= count if request.needs_prompt_logprobs else 0
            room -= max(count, math.ceil(draft_prefill_budget / _DRAFT_LEAD))
        start, tokens = len(request.cache.tokens), request.tokens
        scored = tokens[start + 1 : start + 1 + count] if request.needs_prompt_logprobs else []
        tree = [DraftToken(tokens[-1], row=0)] if count == request.num_uncomputed_tokens else []
        if count or draft_prefill_budget:
            plans.append(_Plan(request, tokens[start : start + count], scored, draft_prefill_budget, tree))
    return plans


def _share_prefill(request: Request, room: int, crowded: bool, scored_room: int) -> tuple[int, int]:
    """How many tokens the target is to read, and how many a draft model. The target does not finish first."""
    count = min(request.num_uncomputed_tokens, min(room, scored_room) if request.needs_prompt_logprobs else room)
    if request.answer.length and request.planner.uses_target_state:  # It resumes, and the root's pass must come later.
        return min(count, request.num_uncomputed_tokens - 1), 0
    if request.answer.length or (crowded and request.planner.chain_length is None):
        return count, 0
    unread = max((proposer.num_uncomputed_tokens() for proposer in request.planner.proposers), default=0)
    draft_prefill_budget = min(unread, _DRAFT_LEAD * room)
    return count if draft_prefill_budget == unread else min(
        count, request.num_uncomputed_tokens - 1
    ), draft_prefill_budget


def _plan_guesses(table: CostTable, plans: Sequence[_Plan]) -> tuple[RowBudget | None, float]:
    """Also returns the seconds that it took."""
    decoding = [plan for plan in plans if plan.tree and plan.request.answer.length]
    if not any(plan.request.planner.proposers for plan in decoding):
        return None, 0.0
    started, trees = time.perf_counter(), {}
    for plan in decoding:
        request = plan.request
        # The target adds a token of its own, so a guess at the last one would gain nothing.
        depth = request.answer.limit - request.answer.length - 1
        plan.draft = trees[request.planner] = request.planner.new_tree(request.tokens, plan.tree[0], depth)
    budget = RowBudget(table, sum(len(plan.pending) for plan in plans), {trees[own]: own.ledger for own in trees})
    checked = planner.propose(trees, budget)
    seconds = time.perf_counter() - started
    for plan, guesses in zip(decoding, checked, strict=True):
        plan.tree += guesses
        plan.request.metrics.draft_seconds += seconds
    return budget, seconds


def _rows(plan: _Plan) -> list[Row]:
    request = plan.request
    cache, length = request.cache, len(request.tokens)
    # The last layers may skip a row that is not wanted, and a head reads their state at the root's parent.
    is_parent = (
        request.planner.uses_target_state
        and request.answer.length > 0
        and len(plan.pending) == request.num_uncomputed_tokens - 1
    )
    rows = cache.rows(plan.pending, wants_logits=bool(plan.tree) or is_parent)
    if plan.scored:
        rows = [row._replace(wants_logits=True) for row in rows]
    return rows + [Row(node.token, cache.sequence, _slot(node.parent, length), True) for node in plan.tree[1:]]


def _verify(plan: _Plan, logits: PassLogits) -> _OutputAt | None:
    if not plan.tree:
        return None
    request, logits = plan.request, logits[len(plan.scored) :]
    row_inputs = [guess.sampling_input(len(request.tokens), guess.checked_children()) for guess in plan.tree]
    sampled_at = request.sampler.verify(logits, row_inputs)

    def output_at(row: int) -> SamplerOutput | None:
        if (token := request.dictated_token()) is None:
            return sampled_at(row)
        if request.num_logprobs is None:
            return SamplerOutput(token, None)
        (fetched,) = request.sampler.fetch(logits[row : row + 1])
        return SamplerOutput(token, token_logprob(fetched, token, request.num_logprobs))

    return output_at


def _score_prompt(plan: _Plan, logits: PassLogits) -> None:
    request = plan.request
    if plan.scored and request.num_prompt_logprobs is not None:
        # A request that was preempted, and then lost its cached text, reads again what it had scored.
        del request.prompt_logprobs[len(request.cache.tokens) :]
        for row, token in zip(request.sampler.fetch(logits[: len(plan.scored)]), plan.scored, strict=True):
            if not math.isfinite(row.max()):
                raise ModelError(_NOT_FINITE)
            request.prompt_logprobs.append(token_logprob(row, token, request.num_prompt_logprobs))


def _accept(plan: _Plan, output_at: _OutputAt) -> list[DraftToken]:
    """Writes the target's tokens for as long as a checked guess foresaw them. Returns those guesses."""
    request, node = plan.request, plan.tree[0]
    if request.answer.length:
        request.metrics.count_pass(plan.tree[1:])
    while True:
        assert node.row is not None
        if (output := output_at(node.row)) is None:
            request.check_grammar()
            raise ModelError(_NOT_FINITE)
        guess = request.write(output, node)
        if not guess or request.answer.finish_reason:
            return node.branch()
        node = guess


def _commit(plan: _Plan, accepted: list[DraftToken]) -> None:
    """Brings the penalties, the target's cache and the proposers to what was accepted."""
    request = plan.request
    length = len(request.cache.tokens)
    request.record_new_tokens()
    request.cache.keep_branch([guess.token for guess in accepted], [_slot(guess, length) for guess in accepted])
    plan.written = len(accepted) + 1
    if plan.draft:
        request.planner.commit(plan.draft, accepted, request.tokens[-1])


def _slot(guess: DraftToken, length: int) -> int:
    """Where the target caches a checked guess that follows `length` certain tokens."""
    assert guess.row is not None
    return length - 1 + guess.row
