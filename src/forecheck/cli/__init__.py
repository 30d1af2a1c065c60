"""The `forecheck` command, which uses only the engine's public interface."""
