"""What the experiments share: programs, runs and netlists, each made once."""

import os
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from forecheck_core.errors import CoreError
from forecheck_core.gates.synthesis import synthesise, system_verilog
from forecheck_core.gates.timing import CriticalPath, critical_paths
from forecheck_core.logic.design import Design, Machine
from forecheck_core.programs.elf import Program
from forecheck_core.programs.reference import run_on_qemu
from forecheck_core.programs.workloads import KERNELS, load_workload
from forecheck_core.simulation.run import Run, Setup, Stats, run_program

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")

DEFAULT = Setup()
PRACTICAL = Setup(Machine.PRACTICAL.design, Machine.PRACTICAL.ratio)
MACHINES = {"Default": DEFAULT, "Practical": PRACTICAL}
UNCHECKED = Setup(checking=False)
CHECKERS_ONLY = Setup(core_enabled=False)
CONSOLE = Console(stderr=True)

workload = cache(load_workload)
_reference = cache(run_on_qemu)
_run = cache(run_program)


def in_parallel(description: str, work: Callable[[Job], Outcome], jobs: Sequence[Job]) -> dict[Job, Outcome]:
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        outcomes = track(pool.map(work, jobs), description, total=len(jobs), console=CONSOLE)
        return dict(zip(jobs, outcomes, strict=True))
    finally:
        pool.shutdown(cancel_futures=True)


def is_right(program: Program, run: Run) -> bool:
    return (run.status, run.output) == _reference(program)


def measure(program: Program, setup: Setup) -> Stats:
    """A figure counts only from a run that gave QEMU's result."""
    run = _run(program, setup)
    if not is_right(program, run):
        raise CoreError(f"A run differed from QEMU's. {run.error or ''} Its set-up was {setup}.")
    return run.stats


def measure_workloads(
    description: str, setups: Sequence[Setup], names: Collection[str] = KERNELS
) -> dict[Setup, dict[str, Stats]]:
    jobs = [(name, setup) for name in names for setup in setups]
    stats = in_parallel(description, lambda job: measure(workload(job[0]), job[1]), jobs)
    return {setup: {name: stats[name, setup] for name in names} for setup in setups}


def ipc(stats: Stats) -> float:
    return stats.instructions / stats.fast_cycles


@dataclass(frozen=True)
class Silicon:
    areas: dict[str, int]
    flip_flops: int
    fast: CriticalPath
    slow: CriticalPath

    def area(self, *prefixes: str) -> int:
        return sum(area for part, area in self.areas.items() if part.startswith(prefixes or ""))

    @property
    def lone_checker(self) -> int:
        """Without the link check, which a machine with no fast core would not have."""
        return self.area("checker/") - self.area("checker/links/")

    @property
    def least_ratio(self) -> float:
        return self.slow.delay / self.fast.delay


@cache
def silicon(design: Design) -> Silicon:
    with CONSOLE.status(f"Synthesising the system with N = {design.checkers}, which takes minutes"):
        netlist = synthesise(system_verilog(design))
        return Silicon(netlist.areas(), len(netlist.flip_flops), *critical_paths(netlist))
