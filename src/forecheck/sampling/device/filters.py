"""Penalties, temperature and filters over scores [rows, vocabulary]. A token that is ruled out scores -inf."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from forecheck.backends.torch.devices import upload
from forecheck.sampling.penalties import Penalties
from forecheck.sampling.settings import SamplingParams

# This floor keeps float32 from dividing by zero, and is too small to alter which token is sampled.
LOWEST_TEMPERATURE = 1e-30


def penalised(logits: Tensor, penalties: Penalties, paths: Sequence[Sequence[int]]) -> Tensor:
    """Applies biases and penalties. Each row follows the recorded tokens, and then its own path of draft tokens."""
    if not penalties.has_penalties and not penalties.biased_ids.size:
        return logits
    scores, device, sampling = logits.clone(memory_format=torch.contiguous_format), logits.device, penalties.sampling
    if penalties.biased_ids.size:
        scores[:, upload(penalties.biased_ids, device)] += upload(penalties.biases, device)
    if penalties.has_penalties:
        ids, row_counts, factors = zip(*map(penalties.occurrences, paths), strict=True)
        indexes = upload(np.concatenate([row * scores.shape[1] + row_ids for row, row_ids in enumerate(ids)]), device)
        counts = upload(np.concatenate(row_counts, dtype=np.float32), device)
        chosen, penalty = scores.view(-1)[indexes], upload(np.concatenate(factors), device)
        chosen = torch.where(chosen > 0, chosen / penalty, chosen * penalty)
        chosen = chosen - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
        scores.view(-1)[indexes] = chosen
    return scores


def within(scores: Tensor, temperature: float, max_gap: float = math.inf) -> Tensor:
    """Scores divided by a positive temperature, with each row's best at 0, and -inf beyond `max_gap` below it."""
    return _at_least((scores - scores.amax(1, keepdim=True)) / max(temperature, LOWEST_TEMPERATURE), -max_gap)


def filtered(scores: Tensor, sampling: SamplingParams, max_gap: float = math.inf) -> Tensor:
    """The log-weights that a positive temperature and the filters make of the scores."""
    if not sampling.filters_untempered:
        return _truncated(within(scores, sampling.temperature, max_gap), sampling)
    kept = _truncated(within(scores, 1, max_gap * max(sampling.temperature, 1)), sampling)
    return within(kept, sampling.temperature, max_gap)


def _truncated(tempered: Tensor, sampling: SamplingParams) -> Tensor:
    """Applies top-k, top-p and min-p to scores whose best in each row is 0."""
    if 0 < sampling.top_k < tempered.shape[1]:
        tempered = _at_least(tempered, tempered.topk(sampling.top_k).values[:, -1:])
    if sampling.top_p < 1:
        ranked, ids = tempered.sort(descending=True, stable=True)
        ranked[:, 1:].masked_fill_(ranked.softmax(1).cumsum(1)[:, :-1] >= sampling.top_p, -math.inf)
        tempered = tempered.scatter(1, ids, ranked)
    return _at_least(tempered, math.log(sampling.min_p)) if sampling.min_p > 0 else tempered


def _at_least(scores: Tensor, floor: Tensor | float) -> Tensor:
    return scores.masked_fill(scores < floor, -math.inf)
