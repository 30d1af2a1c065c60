"""Structured output: grammars and a parser for JSON under a schema, tool calls, and reasoning."""
