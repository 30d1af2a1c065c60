"""Builds the prompt that Ollama builds for a model from its store."""
