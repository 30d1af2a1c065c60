import gc
import os
import shutil

import pytest

from forecheck_core.programs.compiler import library_folder

MISSING = [tool for tool in ("verilator", "qemu-riscv32") if not shutil.which(tool)]
if not library_folder().is_dir():
    MISSING.append("picolibc")
NEED_NONE = ("test_proof.py", "test_package.py")

# As in the command: the default threshold keeps scanning the millions of objects of a design.
gc.set_threshold(100_000)


def pytest_runtest_setup(item):
    if MISSING and not os.environ.get("CI") and item.path.name not in NEED_NONE:
        pytest.skip(f"needs {' and '.join(MISSING)}")
