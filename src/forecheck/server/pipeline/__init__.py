"""Runs a request on any route: queues it, reads the engine's streams, and sends the reply."""
