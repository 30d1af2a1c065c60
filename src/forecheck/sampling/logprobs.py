"""The model's own log-probabilities, before any penalty, temperature or filter."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class TokenLogprob:
    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens as (id, logprob), best first


def token_logprob(logits: NDArray[np.float32], token: int, top_count: int) -> TokenLogprob:
    logprobs = logits.astype(np.float64)  # [vocabulary]
    logprobs -= logprobs.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    top = []
    if top_count:
        ids = np.flatnonzero(logits >= np.partition(logits, -top_count)[-top_count])
        top = [(int(i), float(logprobs[i])) for i in ids[np.argsort(-logits[ids], kind="stable")[:top_count]]]
    return TokenLogprob(token, float(logprobs[token]), top)
