"""Embedding models and rerankers, which read each text once and write nothing."""
