"""A pytest plugin that replaces the core with the build of `make sanitize` in the folder $SANITIZED."""

import importlib.util
import os
import sys
from pathlib import Path

(_file,) = Path(os.environ["SANITIZED"]).glob("forecheck/_core*.so")
_spec = importlib.util.spec_from_file_location("forecheck._core", _file)
sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[_spec.name])
