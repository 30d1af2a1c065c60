"""The `forecheck` command. It reaches the engine through the public interface alone."""
