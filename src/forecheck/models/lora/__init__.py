"""Applies LoRA adapters to a model of any architecture."""
