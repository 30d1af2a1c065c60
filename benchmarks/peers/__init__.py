"""Forecheck beside llama.cpp, ik_llama.cpp and transformers."""
