"""The sources of draft tokens, one in each file, behind the interface in `base.py`."""
