"""Tells whether rounding can explain why two answers diverged."""

from typing import Any

from forecheck import Engine

# How far rounding alone may move a logprob, by the type of the weights. A logit near 100, as GPT-2 has them, takes
# steps of 0.5 in bf16.
LOGPROB_TOLERANCE = {"bf16": 1.0, "f16": 0.125, "f32": 0.002}


def tie_margin(engine: Engine, text: list[int], expected: int, actual: int, options: dict[str, Any]) -> float | None:
    """The smallest shift of the logits after `text` that makes plain decoding pick `actual` over `expected`.

    Returns None if the shift exceeds rounding. Real decoding is used, so the seed's noise and the filters count.
    """
    limit = LOGPROB_TOLERANCE[engine.info.weights]
    for margin in (limit / 16, limit / 8, limit / 4, limit / 2, limit):
        bias = {actual: margin / 2, expected: -margin / 2}
        nudged: dict[str, Any] = options | {"max_tokens": 1, "logit_bias": bias}
        if engine.generate(text, **nudged).token_ids == [actual]:
            return margin
    return None
