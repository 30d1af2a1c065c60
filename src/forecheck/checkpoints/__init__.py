"""Hub ids and folders in; one description of a model out."""
