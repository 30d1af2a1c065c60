"""Sampling in PyTorch, for logits on a GPU. The host's modules of the same names define it, and are its reference.

Every shape here is known in advance, so nothing waits for the device. MPS has no float64, so nothing uses it.
"""
