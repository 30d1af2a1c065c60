"""Large requests, long mixed loads, and many chat templates."""
