"""A package for each API that the server speaks, and one for the chat page. `handler.py` has the base class."""
