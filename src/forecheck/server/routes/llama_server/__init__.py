"""llama-server's native API, and the tokenizer routes that vLLM shares with it."""
