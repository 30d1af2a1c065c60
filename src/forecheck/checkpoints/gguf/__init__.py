"""Reads GGUF files, and translates their metadata, tokenizer and tensors to Hugging Face conventions."""
