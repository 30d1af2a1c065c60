"""Inputs for the matrix kernels, and a NumPy reference for how the quantised kernels round them."""

import numpy as np


def rounds_by_quads(path, weights_format):
    """Whether the inputs get a step for every four, as `QuadInput` in `kernels/inputs.h` describes."""
    return path == "avx2" and weights_format in ("q8_0", "iq4_nl", "iq4_xs")


# The bits of a weight's level, in the formats whose inputs leave headroom for one within a byte.
_LEVEL_BITS = {"q2": 2, "q3": 3, "q4": 4, "q5": 5, "mxfp4": 5, "iq3_s": 5}
_LEVEL_BITS |= {"nvfp4": 5, "iq1": 5, "pq2": 2, "ptq1": 2, "tq": 2}
# The inputs that share a scale, in the formats whose blocks have one scale.
_SHARING_INPUTS = {"q2_0": 64} | dict.fromkeys(["q1_0", "pq2_0", "ptq1_0", "tq1_0", "tq2_0"], 128)


def quantised_inputs(values, path, weights_format):
    by_quads = rounds_by_quads(path, weights_format)
    bits = next((bits for name, bits in _LEVEL_BITS.items() if weights_format.startswith(name)), 1)
    width = 256 if weights_format.endswith("_k") else _SHARING_INPUTS.get(weights_format, 32)
    blocks = np.pad(values, [(0, 0), (0, -values.shape[1] % width)]).reshape(len(values), -1, width)
    sizes = _quad_steps(blocks) if by_quads else np.abs(blocks)
    scales = sizes.max(-1, keepdims=True) / np.float32(4096 if by_quads else (256 - 2**bits) // 2)
    inverses = 1 / np.where(scales == 0, 1, scales)
    multiples = np.floor(sizes * inverses) + 1 if by_quads else 1
    scaled = blocks * inverses / multiples
    levels = np.trunc(scaled.astype(np.float64) + np.copysign(0.5, scaled))
    return (levels * multiples * scales).reshape(len(values), -1)[:, : values.shape[1]]


def _quad_steps(blocks):
    """For each value, the step at which the values of either sign in its quad add up to at most 126."""
    shares = blocks.reshape(-1, 2, 2, 2) * np.float32(1 / 126)  # [octet, group, quad, column]
    sums = [np.maximum(sign * shares, 0).sum(3, keepdims=True).sum(1, keepdims=True) for sign in (1, -1)]
    return np.broadcast_to(np.maximum(*sums), shares.shape).reshape(blocks.shape)


def edge_case_rows(random, rows, columns):
    """Random rows of very different magnitudes, then the patterns that overflow or round badly."""
    values = random.normal(size=(rows, columns)) * 10.0 ** random.integers(-7, 4, (rows, 1))
    signs = (-1.0) ** np.arange(columns)
    halves = np.r_[127, np.arange(columns - 1) % 31 - 15.5]
    outlier = np.r_[6e4, np.full(columns - 1, 1e-3)]
    patterns = [np.zeros(columns), np.ones(columns), -np.ones(columns), signs, -signs, halves, outlier]
    return np.vstack([values, *patterns, np.r_[1, -np.ones(columns - 1)]]).astype(np.float32)
