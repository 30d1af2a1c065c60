"""The CPU backend, over the C++ core."""
