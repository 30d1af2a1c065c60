"""The routes of llama-server's own, and those that vLLM shares with it."""
