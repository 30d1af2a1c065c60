"""Tells whether rounding can explain why two answers diverged."""

from typing import Any

from forecheck import Engine

# How far rounding alone may move a logprob, by the type of the weights. A logit near 100, as GPT-2 has them, takes
# steps of 0.5 in bf16.
LOGPROB_TOLERANCE = {"bf16": 1.0, "f16": 0.125, "f32": 0.002}


def tie_margin(
    engine: Engine, prompt: list[int], answer: list[int], expected: int, actual: int, options: dict[str, Any]
) -> float | None:
    """The smallest shift of the logits after `answer` that makes plain decoding pick `actual` over `expected`.

    Returns None if the shift exceeds rounding. Real decoding is used, so the seed's noise and the filters count.
    """
    # A schema starts anew after any prompt, so under a schema the answer is written again.
    text, rewritten = (prompt, answer) if "json_schema" in options else (prompt + answer, [])
    limit = LOGPROB_TOLERANCE[engine.info.weights]
    for margin in (limit / 16, limit / 8, limit / 4, limit / 2, limit):
        # A bias may also change an earlier token of that answer, so each of the two tokens gets its turn.
        for bias in ({actual: margin}, {expected: -margin}):
            nudged: dict[str, Any] = options | {"max_tokens": len(rewritten) + 1, "logit_bias": bias}
            engine.clear_cache()
            if engine.generate(text, speculation="off", **nudged).token_ids == [*rewritten, actual]:
                return margin
    return None
