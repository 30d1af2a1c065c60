"""Hub ids, folders and GGUF files in; one description of a model out."""
