"""What the benchmarks share: timing contestants in turn, starting servers, and writing random models."""
