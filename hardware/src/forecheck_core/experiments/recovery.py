"""What errors cost."""

from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from forecheck_core.experiments.lab import DEFAULT, PRACTICAL, measure_workloads
from forecheck_core.experiments.page import Claim, Section, plot, span, table
from forecheck_core.programs.workloads import KERNELS
from forecheck_core.simulation.run import Setup, Stats

_FAULT_RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1)
_SPARSE_RATE = 0.003  # Enough recoveries to average, and few that overlap.
TARGET_CYCLES = 150


def recovery(folder: Path) -> Section:
    faulty = [replace(DEFAULT, fault_rate=rate) for rate in _FAULT_RATES]
    runs = measure_workloads("Slowdown", [DEFAULT, *faulty])
    clean = runs[DEFAULT]

    def slowdown(setup: Setup, name: str) -> float:
        return runs[setup][name].fast_cycles / clean[name].fast_cycles

    with plot(
        folder / "slowdown.png", ("Bit flips per fast cycle", "Slowdown"), ("Errors per instruction", "Slowdown")
    ) as panels:
        for name in KERNELS:
            errors = [runs[setup][name].recoveries / clean[name].instructions for setup in faulty]
            slowdowns = [slowdown(setup, name) for setup in faulty]
            panels[0].loglog(_FAULT_RATES, slowdowns, ".-", label=name)
            panels[1].loglog(errors, slowdowns, ".-")
    rates = [
        [
            f"{setup.fault_rate:g}",
            f"{_total(runs[setup], 'recoveries') / _total(runs[setup], 'fast_cycles') * 1e6:,.0f}",
            f"{_total(runs[setup], 'executed_alone') / _total(clean, 'instructions'):.1%}",
            f"{geometric_mean(slowdown(setup, name) for name in KERNELS):.2f}",
            span((slowdown(setup, name) for name in KERNELS), ".2f"),
        ]
        for setup in faulty
    ]

    costs, cost_rows = {}, []
    for setup in (Setup(ratio=10), DEFAULT, Setup(ratio=40), PRACTICAL):
        ratio, setups = setup.ratio, [setup, replace(setup, fault_rate=_SPARSE_RATE)]
        sound, hit = measure_workloads(f"Recoveries at R = {ratio}", setups).values()
        count = _total(hit, "recoveries")
        costs[ratio] = (_total(hit, "fast_cycles") - _total(sound, "fast_cycles")) / count
        length, timeouts = _total(hit, "recovery_cycles") / count, _total(hit, "timeouts") / count
        cost_rows.append(
            [
                f"{ratio}, practical" if setup == PRACTICAL else ratio,
                f"{count:,}",
                f"{timeouts:.0%}",
                f"{length:.0f}",
                f"{costs[ratio]:.0f}",
            ]
        )
    cost = costs[DEFAULT.ratio]
    lost = 300 * cost / 10e9
    return Section(
        "The cost of errors",
        [
            """An error is a recovery: most flips land where nothing reads them. At high rates the checker gives up on
            the core for longer, and the machine nears the speed of a checker alone.""",
            table(["Flips a cycle", "Errors in a million cycles", "Executed alone", "Slowdown", "Range"], rates),
            "![Slowdown against the rate of flips and of errors](slowdown.png)",
            f"""Recoveries at {_SPARSE_RATE} flips a cycle, in fast cycles. The length runs from finding the mistake to
            the core's next right record, as `recovery_cycles` counts it. The cost is the run's extra time over
            its recoveries, so it includes discarded work and the watchdog's wait.""",
            table(["R", "Recoveries", "Found by the watchdog", "Length", "Cost"], cost_rows),
            f"""**Extrapolated:** 300 errors a second at 10 GHz, at {cost:.0f} cycles each, would lose {lost:.5%} of the
            time. That is one error in 33 million cycles, and no run here is so long. The loss reaches 1% at
            {0.01 * 10e9 / cost / 1e6:.1f} million errors a second.""",
        ],
        [
            Claim(
                f"A recovery costs at most {TARGET_CYCLES} cycles at R = 20",
                f"{cost:.0f} cycles, on average over random flips",
                cost <= TARGET_CYCLES,
            ),
            Claim(
                "Hundreds of errors a second cost nothing", f"{lost:.5%} for 300 at 10 GHz, extrapolated", lost < 1e-4
            ),
        ],
    )


def _total(runs: dict[str, Stats], figure: str) -> int:
    return sum(getattr(stats, figure) for stats in runs.values())
