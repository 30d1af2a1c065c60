"""Moves the clock so as to hold a chosen rate of errors."""

import math

from amaranth import Module, Mux, Signal
from amaranth.lib.wiring import Component, In, Out

from forecheck_core.logic.design import MAX_CHECKERS, Design, Machine

PERIOD_STEPS = 256
TARGET_BITS = 24
_SEARCH_CYCLES = 8
# Bounds on the slow clock's critical path over the fast one's, since synthesis takes too long to ask it for each run.
# The experiments check those of the two machines. The others leave room for the mapping to vary.
_LEAST_RATIO_IF_PRACTICAL = 3.34
_LEAST_RATIOS = {20: 6.9, MAX_CHECKERS: 9.0}  # For at most so many lanes.
_LEAST_RATIOS_IF_THIN = {20: 3.7, MAX_CHECKERS: 5.0}


def least_ratio(design: Design) -> float:
    if design == Machine.PRACTICAL.design:
        return _LEAST_RATIO_IF_PRACTICAL
    bounds = _LEAST_RATIOS_IF_THIN if design.sharing else _LEAST_RATIOS
    return next(ratio for lanes, ratio in bounds.items() if design.checkers <= lanes)


def floor_for(design: Design, ratio: int) -> int:
    """A ratio that is too low even at the safe clock leaves the governor no room."""
    return min(math.ceil(least_ratio(design) / ratio * PERIOD_STEPS), PERIOD_STEPS) - 1


class Governor(Component):
    """An integrator: each error lengthens the period by a step, and each cycle shortens it by `target` of a step.

    The two cancel when errors come at `target` a slow cycle. Until the first error it descends quickly.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "target": In(TARGET_BITS),  # A fraction. Zero keeps the safe clock.
                "error": In(1),
                "floor": In(range(PERIOD_STEPS)),  # The lowest `period` that leaves the checker its time.
                "period": Out(range(PERIOD_STEPS)),  # The period is (this + 1) / PERIOD_STEPS of the safe one.
            }
        )

    def elaborate(self, platform: None) -> Module:
        m = Module()
        step = 1 << TARGET_BITS
        safe = PERIOD_STEPS * step - 1
        level, has_erred = Signal(range(safe + 1), init=safe), Signal()
        descent = Mux(has_erred | (self.target == 0), self.target, step // _SEARCH_CYCLES)
        moved = level + Mux(self.error, step, 0) - descent
        lowest = self.floor << TARGET_BITS
        m.d.sync += [
            level.eq(Mux(moved < lowest, lowest, Mux(moved > safe, safe, moved))),
            has_erred.eq(has_erred | self.error),
        ]
        m.d.comb += self.period.eq(level[TARGET_BITS:])
        return m
