"""The native backend's model architectures and draft heads, and `Checkpoint`, which describes a model's files."""
