"""`Engine`, the state of a request, and the one loop."""
