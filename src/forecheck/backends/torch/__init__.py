"""The PyTorch backend, for transformers' causal models. It needs the `torch` extra, so it is imported lazily."""
