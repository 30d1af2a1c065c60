"""GGUF files, described in the terms of a Hugging Face folder."""
