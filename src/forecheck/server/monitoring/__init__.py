"""Prometheus metrics, the request log, and the middleware that feeds both."""
