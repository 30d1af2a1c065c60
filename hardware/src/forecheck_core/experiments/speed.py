"""What checking costs in time, when nothing goes wrong."""

from pathlib import Path
from statistics import geometric_mean

from forecheck_core.experiments.lab import MACHINES, UNCHECKED, ipc, measure_workloads
from forecheck_core.experiments.page import Claim, Section, span, table
from forecheck_core.programs.workloads import WORKLOADS

_MEAN, _EACH = 0.97, 0.95


def speed(folder: Path) -> Section:
    alone, *checked = measure_workloads("Without faults", [UNCHECKED, *MACHINES.values()], WORKLOADS).values()
    default, practical = shares = [{name: ipc(runs[name]) / ipc(alone[name]) for name in WORKLOADS} for runs in checked]
    rows = [[name, f"{ipc(alone[name]):.2f}", *(f"{own[name]:.1%}" for own in shares)] for name in WORKLOADS]
    rows.append(["**Mean**", "", *(f"**{geometric_mean(own.values()):.1%}**" for own in shares)])
    slowest, *others = sorted(WORKLOADS, key=practical.__getitem__)
    return Section(
        "Speed without faults",
        [
            "As a share of the unchecked core's, at the same clock.",
            table(["Workload", "IPC unchecked", *MACHINES], rows),
            """The core has no logic for a float division or conversion, or for `fmin`, `fmax` and `fclass`, so a
            checker executes each alone. That is what slows `orbit`, and any program that has one in its inner loop.
            The unchecked run is allowed that checker at the fast clock, which its gates could not keep up with.""",
        ],
        [
            Claim(
                f"The practical machine keeps {_MEAN:.0%} of the core's speed in the mean",
                f"{geometric_mean(practical.values()):.1%}. "
                f"The default one keeps {geometric_mean(default.values()):.1%}",
                geometric_mean(practical.values()) >= _MEAN,
            ),
            Claim(
                f"It keeps {_EACH:.0%} on each workload",
                f"{practical[slowest]:.1%} on `{slowest}`, "
                f"and {span((practical[name] for name in others), '.1%')} on the others",
                practical[slowest] >= _EACH,
            ),
        ],
    )
