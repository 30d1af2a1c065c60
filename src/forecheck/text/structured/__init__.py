"""Answers with a structure: JSON under a schema, tool calls, and thinking."""
