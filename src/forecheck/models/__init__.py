"""The architectures that run natively, and a checkpoint as the engine sees it."""
