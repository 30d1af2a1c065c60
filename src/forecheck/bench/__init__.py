"""Measures and checks speculation on the user's own models, through the public interface alone."""
