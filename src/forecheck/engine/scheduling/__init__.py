"""Continuous batching: admission, preemption, and the thread that runs the passes."""
