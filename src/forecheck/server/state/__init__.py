"""The state that outlives a request: loaded models, the queue, and each client's stored responses."""
