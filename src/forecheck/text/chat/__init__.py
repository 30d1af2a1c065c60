"""From chat messages to the text that a model reads."""
