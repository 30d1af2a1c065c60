"""QEMU, the independent reference for what a program should do."""

import subprocess
import tempfile
from pathlib import Path

from forecheck_core.cache import cache_root
from forecheck_core.errors import CoreError
from forecheck_core.programs.elf import NAME, Program
from forecheck_core.tools import find_tool

QEMU_CPU = "rv32,f=false,d=false,zfinx=true"


def run_on_qemu(program: Program, timeout_seconds: float = 600) -> tuple[int, bytes]:
    """The program's exit status and standard output. If a signal killed it, the status is minus that signal."""
    qemu = find_tool("qemu-riscv32")
    with tempfile.TemporaryDirectory(dir=cache_root()) as folder:
        path = Path(folder) / "program.elf"
        path.write_bytes(program.elf)
        path.chmod(0o700)
        try:
            done = subprocess.run(
                [qemu, "-cpu", QEMU_CPU, "-0", NAME, str(path), *program.arguments],
                cwd=folder,  # A core dump lands here.
                input=program.input,
                capture_output=True,
                timeout=timeout_seconds,
            )
        except subprocess.TimeoutExpired:
            raise CoreError(f"The program did not end within {timeout_seconds:g} seconds under QEMU.") from None
    return done.returncode, done.stdout
