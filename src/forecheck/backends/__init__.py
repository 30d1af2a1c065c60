"""The backends, which run a model over a batch of rows, and the management of their KV caches."""
