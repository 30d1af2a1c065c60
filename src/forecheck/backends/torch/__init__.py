"""Runs the causal models of transformers. It needs the `torch` extra, so it is imported only once it is chosen."""
