"""Guesses at what the target will write. Drafters propose, and never decide."""
