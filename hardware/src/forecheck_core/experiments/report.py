"""Runs every experiment and writes the results page."""

from pathlib import Path

from forecheck_core.experiments.exactness import exactness, trusted_side
from forecheck_core.experiments.lab import CONSOLE, PRACTICAL
from forecheck_core.experiments.objection import objection
from forecheck_core.experiments.omissions import omissions
from forecheck_core.experiments.overclock import gains, late_results
from forecheck_core.experiments.page import Section, table
from forecheck_core.experiments.recovery import recovery
from forecheck_core.experiments.simulator_speed import simulator_speed
from forecheck_core.experiments.size import area_and_paths
from forecheck_core.experiments.speed import speed
from forecheck_core.experiments.throughput import throughput
from forecheck_core.programs.workloads import KERNELS, WORKLOADS
from forecheck_core.tools import find_tool

_EXPERIMENTS = (
    speed,
    area_and_paths,
    gains,
    exactness,
    late_results,
    recovery,
    omissions,
    throughput,
    objection,
    trusted_side,
    simulator_speed,
)


def write_report(folder: Path) -> None:
    find_tool("qemu-riscv32")
    sections = []
    for number, experiment in enumerate(_EXPERIMENTS, start=1):
        CONSOLE.print(f"{number} of {len(_EXPERIMENTS)}: {experiment.__name__.replace('_', ' ')}", style="bold")
        sections.append(experiment(folder))
    claims = [claim for section in sections for claim in section.claims]
    verdicts = table(
        ["Claim", "Measured", "Verdict"],
        [[claim.statement, claim.measured, "holds" if claim.holds else "**fails**"] for claim in claims],
    )
    method = Section(
        "Method",
        [
            f"""`forecheck-core experiments` writes this page and its plots. Cycle counts come from the design's Verilog
            under Verilator, and repeat exactly. They show ratios, not gigahertz. The default machine has
            N = 20 checkers on a clock R = 20 times slower, and the practical one N = {PRACTICAL.design.checkers} and
            R = {PRACTICAL.ratio}. A section that names neither is about the default one and the first {len(KERNELS)}
            workloads. The core omits its three rare cases, a workload is about 100,000 instructions, and means are
            geometric. Speeds count only runs whose output is QEMU's.""",
            table(["Workload", "What it does"], WORKLOADS.items()),
        ],
    )
    parts = [section.markdown() for section in (Section("Verdicts", [verdicts]), method, *sections)]
    (folder / "results.md").write_text("\n\n".join(["# Results", *parts]) + "\n", encoding="utf-8")
