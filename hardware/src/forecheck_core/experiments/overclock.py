"""Which units are late first, and what running past the safe clock, or below the safe voltage, gains."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from numpy.typing import NDArray

from forecheck_core.errors import CoreError
from forecheck_core.experiments.lab import (
    DEFAULT,
    MACHINES,
    PRACTICAL,
    UNCHECKED,
    in_parallel,
    measure,
    silicon,
    workload,
)
from forecheck_core.experiments.omissions import gates_saved
from forecheck_core.experiments.page import Claim, Section, plot, span, table
from forecheck_core.gates import voltage
from forecheck_core.gates.margin import VOLTAGE_AND_TEMPERATURE, WITH_PROCESS
from forecheck_core.gates.settling import SHORTEST
from forecheck_core.logic.governor import PERIOD_STEPS
from forecheck_core.overclocking import Sample, fast_side, sample
from forecheck_core.programs.workloads import WORKLOADS
from forecheck_core.simulation.run import Overclock, Setup, Stats, run_program

_MARGINS = (1, VOLTAGE_AND_TEMPERATURE, WITH_PROCESS)
_TARGETS = (1e-4, 1e-3)
_GOVERNED_SCALE = 30
_PLOTTED = "chain"
_PERIODS = np.arange(1, PERIOD_STEPS + 1) / PERIOD_STEPS
_SPEED, _ENERGY = 1.15, 0.9
# A register belongs to the first whose prefix it has.
_UNITS = {
    "core.frontend": "Fetch and decode",
    "core.renamer": "Renaming",
    "core.scheduler": "Scheduling",
    "core.integer": "Bypass and ALUs",
    "core.memory": "Loads and stores",
    "core.arithmetic.float_unit": "Float unit",
    "core.arithmetic.divider": "Divider",
    "core.arithmetic": "Multiplier, and rounding",
    "core": "Issue, registers and commit",
    "queue": "Commit queue",
}


@dataclass(frozen=True)
class Merit:
    """Relative to the complete core alone, at its safe clock and the nominal voltage."""

    speed: float
    energy: float


@cache
def _samples(setup: Setup) -> dict[str, Sample]:
    fast_side(setup.design)  # Once, before the threads want it.
    return in_parallel("Timing the gates", lambda name: sample(workload(name), setup), list(WORKLOADS))


def _governed(setup: Setup, name: str, target: float, margin: float = 1, *, moves_voltage: bool = False) -> Stats:
    clock = Overclock(_samples(setup)[name].late, error_target=target, margin=margin, moves_voltage=moves_voltage)
    return measure(workload(name, scale=_GOVERNED_SCALE), replace(setup, overclock=clock))


def gains(folder: Path) -> Section:
    for setup in MACHINES.values():
        _samples(setup), silicon(setup.design)
    gates_saved(DEFAULT.design.omissions)

    def merit(job: tuple[str, float, bool, str]) -> Merit:
        machine, margin, moves_voltage, name = job
        stats = _governed(MACHINES[machine], name, _TARGETS[0], margin, moves_voltage=moves_voltage)
        alone = measure(workload(name, scale=_GOVERNED_SCALE), UNCHECKED)
        return _merit(MACHINES[machine], stats, alone, moves_voltage=moves_voltage)

    merits = in_parallel("Governing", merit, list(product(MACHINES, _MARGINS, (False, True), WORKLOADS)))
    rows, means = [], {}
    for machine, margin in product(MACHINES, _MARGINS):
        faster, lower = ([merits[machine, margin, knob, name] for name in WORKLOADS] for knob in (False, True))
        mean = means[machine, margin] = Merit(
            geometric_mean(each.speed for each in faster), geometric_mean(each.energy for each in lower)
        )
        by_clock = [
            f"{mean.speed:.2f} ({span((each.speed for each in faster), '.2f')})",
            f"{geometric_mean(each.energy for each in faster):.2f}",
        ]
        by_voltage = [
            f"{geometric_mean(each.speed for each in lower):.2f}",
            f"{mean.energy:.2f} ({span((each.energy for each in lower), '.2f')})",
        ]
        rows.append([machine, margin if margin > 1 else "None", *by_clock, *by_voltage])
    reached, bare = means["Practical", VOLTAGE_AND_TEMPERATURE], means["Practical", 1]
    return Section(
        "Past the safe clock",
        [
            f"""**This section is modelled.** It gives speed and energy for the same work, against the complete core at
            its safe clock with no checkers. That clock allows for a [margin](design.md#the-margin): none,
            {VOLTAGE_AND_TEMPERATURE} for voltage and temperature, or {WITH_PROCESS} for a slow process too. The chip
            is taken to be a typical one, on a typical day. The governor holds {_TARGETS[0] * 1e6:.0f} errors in a
            million cycles, by moving either the clock or, at the safe clock, the core's voltage.""",
            table(["Machine", "Margin", "By the clock: speed", "Energy", "By the voltage: speed", "Energy"], rows),
            f"""The checkers keep their whole margin. They take the lowest voltage that is safe at the run's shortest
            period, and the crossing between the voltages is taken as free. At R = {PRACTICAL.ratio} the practical
            machine's checkers allow no period below {silicon(PRACTICAL.design).least_ratio / PRACTICAL.ratio:.2f} of
            the safe one, so a larger margin cannot make it faster. Two things favour the checked machines.
            The unchecked core keeps its logic for making records. And memory's energy is left out, though the checkers
            read everything again, and the practical machine reads all its banks in every cycle.""",
        ],
        [
            Claim(
                f"With a margin of {VOLTAGE_AND_TEMPERATURE}, the practical machine has {_SPEED} times the speed of "
                f"the core at its safe clock, or {_ENERGY} of its energy",
                f"{reached.speed:.3f} times the speed, or {reached.energy:.2f} of the energy, modelled. "
                f"With no margin, {bare.speed:.2f} or {bare.energy:.2f}",
                reached.speed >= _SPEED or reached.energy <= _ENERGY,
            ),
            Claim(
                "With that margin, the default machine beats that core too",
                f"{means['Default', VOLTAGE_AND_TEMPERATURE].speed:.2f} times the speed, modelled. "
                f"With none, {means['Default', 1].speed:.2f}",
                means["Default", VOLTAGE_AND_TEMPERATURE].speed > 1,
            ),
        ],
    )


def _merit(setup: Setup, stats: Stats, alone: Stats, *, moves_voltage: bool) -> Merit:
    chip, ratio, plain = silicon(setup.design), setup.ratio, silicon(DEFAULT.design)
    period = (1 if moves_voltage else stats.mean_period) * chip.fast.delay / plain.fast.delay
    core_volts = voltage.voltage_for(1 / stats.mean_period if moves_voltage else 1)
    slack = ratio * (1 if moves_voltage else stats.shortest_period) / chip.least_ratio
    if slack < 1:
        raise CoreError(f"At R = {ratio} the checkers would be past their own safe clock.")
    slow_area = chip.area("checker/", "governor/")
    power = voltage.power(chip.area() - slow_area, core_volts, 1 / period)
    power += voltage.power(slow_area, voltage.voltage_for(slack), 1 / (ratio * period))
    baseline = voltage.power(plain.area("core/") + gates_saved(setup.design.omissions), voltage.NOMINAL, 1)
    speed = alone.fast_cycles / (stats.fast_cycles * period)
    return Merit(speed, power / baseline / speed)


def late_results(folder: Path) -> Section:
    bits = _samples(PRACTICAL)[_PLOTTED].bits
    units = np.array([next(unit for prefix, unit in _UNITS.items() if name.startswith(prefix)) for name, _ in bits])
    unit_rows = []
    for unit in _UNITS.values():
        firsts = [_first_late(each, units == unit) for each in _samples(PRACTICAL).values()]
        longest = _samples(PRACTICAL)[_PLOTTED].settling.paths[units == unit].max()
        unit_rows.append([unit, f"{longest:.2f}", f"{max(firsts):.2f}", f"{np.median(firsts):.2f}"])
    samples = _samples(DEFAULT)
    held = in_parallel("Governing", lambda job: _governed(DEFAULT, *job), list(product(WORKLOADS, _TARGETS)))
    governor_rows = [
        [
            name,
            *(
                f"{stats.recoveries / stats.fast_cycles * 1e6:,.0f} at {stats.mean_period:.2f}"
                for stats in (held[name, target] for target in _TARGETS)
            ),
        ]
        for name in WORKLOADS
    ]

    labels = ("Period, of the critical path", "Late flip-flops a cycle"), ("Fast cycles", f"Period: {_PLOTTED}")
    with plot(folder / "errors.png", *labels) as (curves, history):
        for name, each in samples.items():
            curves.semilogy(_PERIODS, each.late.rates.sum(axis=1), label=name)
        curves.set(xlim=(SHORTEST + 0.01, 1))
        for target in _TARGETS:
            setup = replace(DEFAULT, overclock=Overclock(samples[_PLOTTED].late, error_target=target), trace="governor")
            codes = run_program(workload(_PLOTTED), setup).trace[:, 0]
            history.plot(np.arange(len(codes)) * setup.ratio, _PERIODS[codes], label=f"{target:g} errors a cycle")
    return Section(
        "Late results",
        [
            f"""**This section is modelled,** with no margin. Every gate of the core and the queue is
            [simulated with its delay](design.md#late-results) on each workload's own run. The table is for the
            practical machine, in shares of its critical path, and by the unit that holds the late flip-flop.
            Periods below {SHORTEST} are not simulated. A late flip-flop is an error only if something reads it.""",
            table(["Unit", "Longest path", "First late, on any workload", "On the median one"], unit_rows),
            "On the default machine, the errors that the governor got and the mean period:",
            table(
                ["Workload", *(f"Asked for {target * 1e6:,.0f} in a million cycles" for target in _TARGETS)],
                governor_rows,
            ),
            "![Late flip-flops against the period, and the governor at work](errors.png)",
        ],
    )


def _first_late(timed: Sample, columns: NDArray[np.bool_]) -> float:
    return float(_PERIODS[timed.settling.wrong[:, columns].any(axis=1)].max(initial=SHORTEST))
