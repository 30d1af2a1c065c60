"""The decode loop, and the state of a request in it."""
