"""`Engine`, and its three parts: loading the models, scheduling requests, and decoding."""
