"""Reads LoRA adapters, from the files of PEFT and of llama.cpp."""
