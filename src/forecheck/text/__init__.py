"""Converts between text and tokens: prompts, chat templates, streamed output and structured output."""
