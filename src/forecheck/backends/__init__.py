"""Runs a model over a batch of rows, and keeps or drops the rows that it cached."""
