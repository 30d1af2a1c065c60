"""The part of Go's `text/template` language that Ollama's models use. It knows nothing of chats."""
