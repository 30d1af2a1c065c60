"""Tells whether rounding can explain why two answers diverged."""

from typing import Any

from forecheck import Engine

# How far rounding alone may move a logprob, by the type of the weights. A logit near 100, as GPT-2 has them, takes
# steps of 0.5 in bf16.
LOGPROB_TOLERANCE = {"bf16": 1.0, "f16": 0.125, "f32": 0.002}
_OUTWEIGHS_ALL = 64.0  # a bias that leaves other tokens no chance


def tie_margin(
    engine: Engine, prompt: list[int], answer: list[int], expected: int, actual: int, options: dict[str, Any]
) -> float | None:
    """The smallest shift of the logits after `answer` that makes plain decoding pick `actual` over `expected`.

    Returns None if the shift exceeds rounding. Real decoding is used, so the seed's noise and the filters count.
    """

    def write(text: list[int], count: int, bias: dict[int, float], **changes: Any) -> list[int]:
        engine.clear_cache()
        nudged: dict[str, Any] = options | {"speculation": "off", "max_tokens": count, "logit_bias": bias} | changes
        return engine.generate(text, **nudged).token_ids

    def wins_alone(token: int, other: int, margin: float) -> bool:
        bias = {token: _OUTWEIGHS_ALL + margin, other: _OUTWEIGHS_ALL}
        return write(prompt + answer, 1, bias, json_schema=None, top_k=0, top_p=1, min_p=0) == [token]

    # A schema starts anew after any prompt, so under a schema the answer is written again.
    text, rewritten = (prompt, answer) if "json_schema" in options else (prompt + answer, [])
    limit = LOGPROB_TOLERANCE[engine.info.weights]
    for margin in (limit / 16, limit / 8, limit / 4, limit / 2, limit):
        written = write(text, len(rewritten) + 1, {actual: margin / 2, expected: -margin / 2})
        if written == [*rewritten, actual]:
            return margin
        # The bias may change an earlier token. Then the two are compared alone, and each must win with the margin.
        has_strayed = written[: len(rewritten)] != rewritten
        if has_strayed and wins_alone(actual, expected, margin) and wins_alone(expected, actual, margin):
            return margin
    return None
