"""Sampling in PyTorch, for logits on a GPU. The NumPy modules of the same names, one folder up, are the reference.

Every shape here is known in advance, so nothing waits for the device. MPS has no float64, so nothing uses it.
"""
