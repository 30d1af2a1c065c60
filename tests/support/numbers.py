"""Inputs for the matrix kernels, and what the quantised ones make of them."""

import numpy as np


def quantised_inputs(values):
    blocks = np.pad(values, [(0, 0), (0, -values.shape[1] % 32)]).reshape(len(values), -1, 32)
    scales = np.abs(blocks).max(-1, keepdims=True) / np.float32(127)
    scaled = blocks * (1 / np.where(scales == 0, 1, scales))
    levels = np.trunc(scaled.astype(np.float64) + np.copysign(0.5, scaled))
    return (levels * scales).reshape(len(values), -1)[:, : values.shape[1]]


def awkward(random, rows, columns):
    """Random rows of very different sizes, then the patterns that overflow or round badly."""
    values = random.normal(size=(rows, columns)) * 10.0 ** random.integers(-7, 4, (rows, 1))
    signs = (-1.0) ** np.arange(columns)
    halves = np.r_[127, np.arange(columns - 1) % 31 - 15.5]
    outlier = np.r_[6e4, np.full(columns - 1, 1e-3)]
    patterns = [np.zeros(columns), np.ones(columns), -np.ones(columns), signs, -signs, halves, outlier]
    return np.vstack([values, *patterns, np.r_[1, -np.ones(columns - 1)]]).astype(np.float32)
