"""The measurements of `forecheck bench` and `forecheck verify`, and the reader of prompt files."""
