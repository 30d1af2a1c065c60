"""The HTTP server, with OpenAI's, Anthropic's, Ollama's and llama-server's APIs. `app.py` puts it together."""
