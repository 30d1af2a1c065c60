"""The accept rules, for all the rows of a pass at once. Scores are [rows, vocabulary], and tokens [rows, 1]."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from forecheck.backends.torch.devices import upload
from forecheck.sampling.device.filters import LOWEST_TEMPERATURE, filtered, within
from forecheck.sampling.device.noise import gumbel
from forecheck.sampling.noise import stream_key
from forecheck.sampling.rules import GREEDY_MAX_GAP, SAMPLED_MAX_GAP, MatchRule, RejectionRule, Rule, ThresholdRule
from forecheck.sampling.sampler import SamplingInput


def choose(rule: Rule, scores: Tensor, row_inputs: Sequence[SamplingInput]) -> Tensor:
    """The target's token for each row."""
    if isinstance(rule, RejectionRule):
        return _verify_draws(rule, filtered(scores, rule.sampling).softmax(1), row_inputs)
    if rule.sampling.temperature == 0:
        tempered, sampled = scores, scores.argmax(1, keepdim=True)
    else:
        tempered = filtered(scores, rule.sampling)
        sampled = _with_noise(rule, tempered, row_inputs).argmax(1, keepdim=True)
    if isinstance(rule, ThresholdRule):
        return _accept_above_threshold(rule, within(tempered, 1), sampled, row_inputs)
    return sampled


def propose(rule: Rule, scores: Tensor, row_inputs: Sequence[SamplingInput]) -> tuple[Tensor, Tensor | None]:
    """A draft model's confidences [rows, vocabulary], and the tokens drawn from them if the rule draws."""
    temperature = rule.sampling.temperature
    if temperature == 0:
        return within(scores, 1, GREEDY_MAX_GAP).softmax(1), None
    tempered = filtered(scores, rule.sampling, SAMPLED_MAX_GAP)
    if isinstance(rule, RejectionRule):
        return tempered.softmax(1), _sample(rule, tempered)
    noisy = _with_noise(rule, tempered, row_inputs) * max(temperature, LOWEST_TEMPERATURE)
    return within(noisy, 1, GREEDY_MAX_GAP).softmax(1), None


def draft_token_ids(row_inputs: Sequence[SamplingInput], device: torch.device) -> Tensor:
    """Each row's draft tokens, as a tensor [rows, most draft tokens of a row] that is padded with -1."""
    ids = np.full((len(row_inputs), max(len(row_input.draft_tokens) for row_input in row_inputs)), -1)
    for row, row_input in zip(ids, row_inputs, strict=True):
        row[: len(row_input.draft_tokens)] = row_input.draft_tokens
    return upload(ids, device)


def _with_noise(rule: MatchRule, tempered: Tensor, row_inputs: Sequence[SamplingInput]) -> Tensor:
    return tempered + gumbel([stream_key(rule.seed, row_input.position) for row_input in row_inputs], tempered)


def _accept_above_threshold(
    rule: ThresholdRule, tempered: Tensor, sampled: Tensor, row_inputs: Sequence[SamplingInput]
) -> Tensor:
    """Replaces a sampled token that is no draft token by the first draft token above the threshold, if any."""
    draft_tokens = draft_token_ids(row_inputs, sampled.device)
    is_close = (tempered.gather(1, draft_tokens.clamp(min=0)) >= math.log(rule.threshold)) & (draft_tokens >= 0)
    is_close &= (draft_tokens != sampled).all(1, keepdim=True)
    first = torch.cat([is_close.int(), torch.ones_like(sampled, dtype=torch.int32)], 1).argmax(1, keepdim=True)
    return torch.cat([draft_tokens, sampled], 1).gather(1, first)


def _verify_draws(rule: RejectionRule, target: Tensor, row_inputs: Sequence[SamplingInput]) -> Tensor:
    """Rejection sampling. A row with no draw gets draft probabilities of 0, so its residual is the whole target."""
    draws, zeros = [row_input.draw for row_input in row_inputs], torch.zeros_like(target[0])
    draft = torch.stack([torch.as_tensor(draw.distribution) if draw else zeros for draw in draws])
    drawn = upload(np.array([[draw.token if draw else 0] for draw in draws]), target.device)
    uniforms = upload(rule.random.random((len(draws), 1), np.float32), target.device)
    draft_prob = draft.gather(1, drawn)
    is_accepted = (draft_prob > 0) & (uniforms * draft_prob < target.gather(1, drawn))
    residual = (target - draft).clamp(min=0)
    residual = torch.where(residual.amax(1, keepdim=True) > 0, residual, target)
    return torch.where(is_accepted, drawn, _sample(rule, residual.log()))


def _sample(rule: RejectionRule, log_weights: Tensor) -> Tensor:
    """Samples by Gumbel-max with fresh noise, since a cumulative sum in float32 would lose the rare tokens."""
    keys = rule.random.integers(1 << 64, size=len(log_weights), dtype=np.uint64).tolist()
    return (log_weights + gumbel(keys, log_weights)).argmax(1, keepdim=True)
