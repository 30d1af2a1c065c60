"""How long a run takes. These are the only figures that depend on the computer."""

import platform
import time
from dataclasses import replace
from pathlib import Path

from forecheck_core.experiments.lab import CONSOLE, DEFAULT, workload
from forecheck_core.experiments.page import Claim, Section, span, table
from forecheck_core.programs.workloads import KERNELS
from forecheck_core.simulation.run import run_program

_FAULT_RATES = (0, 0.01, 0.1, 1)
_LIMIT_SECONDS = 600


def simulator_speed(folder: Path) -> Section:
    def timed(name: str, rate: float) -> float:
        program, start = workload(name), time.perf_counter()
        instructions = run_program(program, replace(DEFAULT, fault_rate=rate)).stats.instructions
        return (time.perf_counter() - start) * 100_000 / instructions

    with CONSOLE.status("Timing the simulator"):
        seconds = {rate: [timed(name, rate) for name in KERNELS] for rate in _FAULT_RATES}
    slowest = max(map(max, seconds.values()))
    return Section(
        "The simulator's speed",
        [
            f"One run of each workload, one at a time, with the simulator already built, on {_processor()}.",
            table(
                ["Flips a cycle", "Seconds for 100,000 instructions"],
                [[rate, span(times, ".1f")] for rate, times in seconds.items()],
            ),
        ],
        [
            Claim(
                "100,000 instructions take under ten minutes at any fault rate, and seconds without faults",
                f"{slowest:.0f} s at worst, and {span(seconds[0], '.1f')} s without faults",
                slowest < _LIMIT_SECONDS and max(seconds[0]) < 60,
            )
        ],
    )


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    names = (
        [line for line in listing.read_text().splitlines() if line.startswith("model name")] if listing.exists() else []
    )
    return names[0].partition(":")[2].strip() if names else platform.machine()
