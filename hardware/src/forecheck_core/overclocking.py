"""Joins the simulator to the gates: a program's own run decides how often each flip-flop of the fast side is late."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from forecheck_core.gates.netlist import FlipFlop, Netlist
from forecheck_core.gates.settling import Settling, Wave, settle
from forecheck_core.gates.synthesis import synthesise, system_verilog
from forecheck_core.logic.design import Design
from forecheck_core.logic.governor import PERIOD_STEPS
from forecheck_core.programs.elf import Program
from forecheck_core.simulation.run import LateBits, Run, Setup, run_program

_SAMPLED_INSTRUCTIONS = 120_000


@dataclass(frozen=True)
class Sample:
    """Some cycles of a run, applied to the gates. `settling` has a column for each of `bits`."""

    bits: list[tuple[str, int]]
    settling: Settling
    cycles: int
    input: bytes  # What the program has read so far.

    @property
    def late(self) -> LateBits:
        return LateBits(self.bits, self.settling.wrong / self.cycles)


@cache
def fast_side(design: Design) -> Netlist:
    return synthesise(system_verilog(design), without=("checker", "governor"))


def sample(program: Program, setup: Setup, *, reads_stdin: bool = False) -> Sample:
    """From the start of a run without faults."""
    sampling = Setup(setup.design, setup.ratio, max_instructions=_SAMPLED_INSTRUCTIONS, trace="flip_flops")
    run, netlist = run_program(program, sampling, reads_stdin=reads_stdin), fast_side(setup.design)
    cycle = run.trace[:, 0]
    after = np.flatnonzero(cycle[1:] == cycle[:-1] + 1) + 1
    after = np.resize(after, len(after) + -len(after) % 64)  # Whole words.
    registers = registers_of(run, netlist)
    source = sources(netlist, run, registers, after - 1, after)
    settling = settle(netlist, list(registers), source, PERIOD_STEPS)
    return Sample(list(registers.values()), settling, len(after), run.input)


def registers_of(run: Run, netlist: Netlist) -> dict[FlipFlop, tuple[str, int]]:
    """The simulator's register and bit for each flip-flop. Synthesis drops unused ones, and merges equal ones."""
    known = {}
    for name, width in run.flip_flops.items():
        for bit in range(width):
            net = name.replace(".", "/", 1) + (f"[{bit}]" if width > 1 else "")
            known[netlist.aliases.get(net, net)] = name, bit
    return {each: known[each.output] for each in netlist.flip_flops if each.clock == "fast_clock"}


def sources(
    netlist: Netlist, run: Run, registers: dict[FlipFlop, tuple[str, int]], *rows: NDArray[np.intp]
) -> Callable[[str], Wave]:
    """Each net that no gate drives, at these rows of the trace. Memory answers at random, and nothing restarts."""
    words, used = np.ascontiguousarray(run.trace.T), np.array(rows)

    def packed(bits: NDArray[np.uint32]) -> Wave:
        return np.packbits(np.ascontiguousarray(bits, bool), axis=1).view(np.uint64)

    sizes = [(width + 31) // 32 for width in run.flip_flops.values()]
    starts = dict(zip(run.flip_flops, 2 + np.cumsum([0, *sizes[:-1]]), strict=True))
    waves = {
        each.output: packed(words[starts[name] + bit // 32][used] >> bit % 32 & 1)
        for each, (name, bit) in registers.items()
    }
    noise = np.random.default_rng(0)
    waves |= {
        net: packed(noise.integers(2, size=used.shape, dtype=np.uint32))
        for net in netlist.inputs
        if net.startswith("core_")
    }
    zeros = packed(np.zeros_like(used[:1], np.uint32))
    waves |= {"last_cycle": packed(words[1][used]), "$true": ~zeros}
    return lambda net: waves.get(net, zeros)
