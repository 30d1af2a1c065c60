"""Rotary position embeddings (RoPE): the frequency of each pair of a head's dimensions, after any scaling."""

import math
from typing import NamedTuple

import numpy as np

from forecheck import checks
from forecheck.errors import UnsupportedModelError
from forecheck.models.config import Config


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # [rotated dimensions / 2], in radians per position
    attention_factor: float  # multiplies both queries and keys
    context: int  # the longest sequence that the scaling supports


def parse_rope(config: Config, head_dim: int, context: int) -> Rope:
    """Reads the RoPE settings, which the caller has merged into the top level of `config`."""
    kind = config.values.get("rope_type", config.values.get("type", "default"))
    config.require({"rope_interleaved": [False]} | ({} if kind == "proportional" else {"partial_rotary_factor": [1]}))
    settings, positive = config.values, config.positive
    theta = checks.number("rope_theta", settings.get("rope_theta", 10000.0), 1, 1e30, above_low=True)
    pairs = np.arange(head_dim // 2)
    frequencies, gain = theta ** (-2 * pairs / head_dim), 1.0
    # llama3 and yarn divide the low frequencies by `factor`, keep the high ones, and interpolate in between.
    match kind:
        case "default":
            pass
        case "linear":
            frequencies /= positive("factor")
        case "proportional":  # The lowest frequencies become zero.
            frequencies *= (pairs < config.fraction("partial_rotary_factor", 1) * head_dim // 2) / positive("factor", 1)
        case "llama3":
            low, high = positive("low_freq_factor"), positive("high_freq_factor")
            turns = frequencies * positive("original_max_position_embeddings") / (2 * math.pi)
            kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
            frequencies *= kept + (1 - kept) / positive("factor")
        case "yarn" if not {"mscale", "mscale_all_dim"} <= settings.keys():
            trained = positive("original_max_position_embeddings", context)
            factor = positive("factor", context / trained)
            # Qwen's instructions for long contexts add the scaling without raising max_position_embeddings.
            context = max(context, int(trained * factor))
            # The indices of the pairs that rotate beta_fast and beta_slow times within the trained context.
            fast, slow = (
                head_dim / 2 * math.log(trained / (2 * math.pi * turns), theta)
                for turns in (positive("beta_fast", 32), positive("beta_slow", 1))
            )
            if config.flag("truncate", True):
                fast, slow = math.floor(fast), math.ceil(slow)
            fast, slow = max(fast, 0), min(slow, head_dim - 1)
            stretched = np.clip((pairs - fast) / (slow - fast or 1e-3), 0, 1)
            frequencies *= 1 - stretched + stretched / factor
            gain = positive("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
        case other:
            kind = "'yarn' with mscale" if other == "yarn" else f"{other!r:.60}"
            raise UnsupportedModelError(
                f"{config.model} has the rope type {kind}, and the native backend has default, linear, "
                "llama3, proportional and yarn."
            )
    # GGUF stores the outcome of Llama 3's scaling in place of its settings.
    divisors = settings.get("rope_divisors", [1] * pairs.size)
    if not isinstance(divisors, list | tuple) or len(divisors) != pairs.size:
        raise checks.invalid_value("rope_divisors", f"a list of {pairs.size} numbers", divisors)
    frequencies /= [checks.number("A rope divisor", divisor, 1e-6, 1e31) for divisor in divisors]
    return Rope(tuple(frequencies.tolist()), gain, context)
