"""Chooses a backend, and loads the models onto it."""
