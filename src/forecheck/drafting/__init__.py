"""Proposes draft tokens, and chooses those that the target verifies. Nothing here decides what is accepted."""
