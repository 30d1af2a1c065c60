"""Finds, downloads and reads a model's files: safetensors folders, GGUF files, Hub repositories and Ollama's store."""
