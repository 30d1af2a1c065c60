"""The OpenAI-compatible server. It reaches the engine through its public interface."""
