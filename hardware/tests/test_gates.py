"""Synthesis, timing and the models built on them."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from forecheck_core.clock_limits import least_ratio
from forecheck_core.errors import CoreError
from forecheck_core.experiments.objection import ideal_cycles
from forecheck_core.gates import library, voltage
from forecheck_core.gates.chip import chip
from forecheck_core.gates.energy import measure_activity
from forecheck_core.gates.netlist import FlipFlop, Gate, Netlist, read_blif
from forecheck_core.gates.settling import settle
from forecheck_core.gates.timing import analyse
from forecheck_core.overclocking import sample
from forecheck_core.programs.workloads import load_workload
from forecheck_core.simulation.run import CoreHealth, Overclock
from forecheck_core.stimulus import consecutive_rows, registers_of, stimulus, traced_run
from machines import DEFAULT, PRACTICAL, exact_stats

# A fast flip-flop inverts itself. A slow one addresses memory, whose answer reaches a clock gate through a part.
TWO_CLOCKS = """
.model top
.inputs fast_clock slow_clock loads__0__word[0]
.outputs loads__0__address[0] loads__0__enable
.subckt $_DFF_P_ C=fast_clock D=inverted Q=fast
.gate INVX1 A=fast Y=inverted
.subckt $_DFFE_PP_ C=slow_clock D=slow E=answer Q=slow
.subckt inner x=loads__0__word[0] z=answer
.cname part
.conn slow loads__0__address[0]
.conn $true loads__0__enable
.model inner
.inputs x
.outputs z
.gate OAI21X1 A=x B=x C=$true Y=z
"""
ONES = 2**64 - 1


def source_of(words):
    """Each net's words before and after the edge."""
    return lambda net: np.array({"$true": [[ONES]], **words}.get(net, [[0]]), np.uint64)


def test_paths_and_areas_worked_out_by_hand():
    netlist = read_blif(TWO_CLOCKS, "top")
    # The layouts are 10 µm high: 9.6 wide for a flip-flop or a clock gate, 1.6 for the inverter and 3.2 for the OAI.
    assert (netlist.area() * 1e6, netlist.area("part/") * 1e6) == pytest.approx((3 * 96 + 16 + 32, 32))
    timing = analyse(netlist)
    # From the Liberty tables at these loads: clock to output, each cell, set-up, and the clock gate's lead.
    assert (timing.fast.nanoseconds, timing.fast.gates) == (pytest.approx(0.15 + 0.04 + 0.18, abs=0.03), 1)
    assert timing.slow.nanoseconds == pytest.approx(0.15 + 1.5 + 0.07 + 0.18 + 0.2, abs=0.05)
    assert (timing.slow.start, timing.slow.end, timing.slow.memory_accesses) == ("slow", "slow", 1)
    assert netlist.feeding(["fast"]).area() * 1e6 == pytest.approx(96 + 16)


def test_missing_cells_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("FORECHECK_CORE_CELLS", str(tmp_path))
    with pytest.raises(CoreError, match="apt-get install qflow-tech-osu018"):
        library.liberty.__wrapped__()


@pytest.mark.parametrize("late_pin", ["data", "enable"])
def test_a_result_is_late_only_in_cycles_that_use_the_long_path(late_pin):
    chain = [Gate("INVX1", (f"n{place}",), f"n{place + 1}", "") for place in range(100)]
    late = FlipFlop("clock", "$true", "q", "")._replace(**{late_pin: "out"})
    ends = [late, FlipFlop("clock", "n50", "halfway", "")]
    netlist = Netlist([*chain, Gate("NAND2X1", ("n100", "open"), "out", "")], ends)
    delays = {gate.output: [0.1] * len(gate.inputs) for gate in netlist.gates}
    # The input moves in eight cycles, and two of them let it through.
    result = settle(netlist, delays, ends, source_of({"n0": [[0], [0xFF]], "open": [[0x303]]}), 100)
    assert result.wrong[64:, 0].tolist() == [2] * 35 + [0]
    assert not result.wrong[64:, 1].any()
    assert result.nanoseconds == pytest.approx(10.1 + 0.18 + 0.2 * (late_pin == "enable"))
    assert result.paths[1] == pytest.approx(0.5, abs=0.02)


def test_energy_worked_out_by_hand():
    """An XOR gate sees a bit by two paths, so it glitches. One flip-flop's clock is gated off in half the cycles."""
    gates = [Gate("BUFX2", ("bit",), "delayed", "logic/"), Gate("XOR2X1", ("bit", "delayed"), "glitch", "logic/")]
    flip_flops = [FlipFlop("fast_clock", "glitch", "q", "fast/", "on"), FlipFlop("slow_clock", "q", "r", "slow/")]
    ports = {"core_load__enable": "on", "core_load__address[0]": "bit", "loads__0__enable": "$true"}
    ports |= {f"stores__0[{place}]": "on" for place in range(4)}
    netlist = Netlist(gates, flip_flops, ["core_load__word[0]"], ports)
    # The bit moves in a quarter of the first run's cycles, and never in the second's.
    words = {"bit": [[0, 0], [0xFFFF, 0]], "on": [[2**32 - 1] * 2], "last_cycle": [[0x1111111111111111] * 2]}
    source = source_of({"$true": [[ONES] * 2], "q": [[0, 0]], **words})
    activity = measure_activity(netlist, {"delayed": [0.3], "glitch": [0.1, 0.1]}, source, runs=2)

    buffer, xor, flip_flop = (library.cells()[name] for name in ("BUFX2", "XOR2X1", "DFFPOSX1"))
    assert buffer.inputs["A"] == pytest.approx(0.00933 * 1.8**2 / 2, rel=0.01)
    one_move = buffer.inputs["A"] + buffer.output + sum(xor.inputs.values()) + 2 * xor.output
    assert activity.logic["logic/"] == pytest.approx([one_move / 4, 0])
    assert activity.logic["fast/"] == pytest.approx([2 * flip_flop.inputs["D"] / 4, 0])
    pulse = 2 * flip_flop.inputs["CLK"]
    assert activity.clocks["fast/"] == pytest.approx([pulse * (1 / 2 + 1)] * 2)  # The gate's own clock never stops.
    assert activity.clocks["slow/"] == pytest.approx([pulse / 4] * 2)
    counts = activity.core_reads, activity.checker_reads, activity.writes
    assert np.array(counts).tolist() == [[1 / 4, 0], [1 / 4, 1 / 4], [1 / 8, 1 / 8]]


def fast_side():
    return chip(PRACTICAL.design, fast_side_only=True)


def test_the_gates_take_the_steps_that_the_simulator_does():
    netlist, timing = fast_side().netlist, fast_side().timing
    result = traced_run(load_workload("orbit", scale=1), PRACTICAL)
    rows = consecutive_rows(result)[200:2248]  # The core has started by then, and the checker is not in the netlist.
    registers = registers_of(result, netlist)
    before, after = (stimulus(netlist, result, result.trace[each]) for each in (rows - 1, rows))
    settling = settle(netlist, timing.delays, list(registers), before, 4)
    assert len(registers) > 10_000
    found = zip(registers, settling.settled, strict=True)
    assert [registers[end] for end, bits in found if (bits != after(end.output)).any()] == []
    assert settling.nanoseconds == pytest.approx(timing.fast.nanoseconds, rel=0.1)


@cache
def late_bits():
    return sample(load_workload("chain", scale=3), PRACTICAL, fast_side()).late


def governed(target, margin=1):
    clock = Overclock(late_bits(), error_target=target, margin=margin)
    return exact_stats(load_workload("chain", scale=30), DEFAULT, overclock=clock)


@pytest.mark.parametrize("target", [3e-4, 2e-3])
def test_the_governor_holds_its_rate(target):
    stats = governed(target)
    assert stats.recoveries / stats.fast_cycles == pytest.approx(target, rel=0.15)
    # Errors rise steeply, so it settles where the gates are first late.
    first_late = (np.flatnonzero(late_bits().rates.any(axis=1))[-1] + 1) / len(late_bits().rates)
    assert stats.mean_period == pytest.approx(first_late, abs=0.01)


def test_a_margin_is_spent_in_full():
    assert governed(1e-3, 1.5).mean_period == pytest.approx(governed(1e-3).mean_period / 1.5, rel=0.03)


@pytest.mark.parametrize("setup", [DEFAULT, replace(PRACTICAL, ratio=4)], ids=["default", "practical"])
def test_the_governor_stops_at_the_checkers_limit(setup):
    """A dead core's state is erased in every cycle, so late bits would change nothing, and flipping them is slow."""
    limit, clock = least_ratio(setup.design) / setup.ratio, Overclock(error_target=1e-3)
    stats = exact_stats(load_workload("chain", scale=3), setup, overclock=clock, core=CoreHealth.DEAD)
    assert limit <= stats.shortest_period < limit + 0.02


def test_the_voltage_model():
    assert voltage.delay(1.44) == pytest.approx(0.8 / 0.5**1.3 * 0.7**1.3)
    assert voltage.voltage_for(voltage.delay(1.44)) == pytest.approx(1.44, abs=1e-4)
    assert (voltage.voltage_for(1), voltage.voltage_for(100)) == (1.8, 0.9)
    assert voltage.safe_voltage_for(1) == pytest.approx(1.8) and voltage.safe_voltage_for(1.4) > voltage.voltage_for(
        1.4
    )
    assert voltage.energy_at(0.9) == 0.25


def test_the_ideal_machine_is_held_back_only_by_dependences_and_width():
    increment, constant = (0x00128293, 0), (0x00100293, 0)  # addi t0, t0, 1 and li t0, 1
    store, load_byte = 0x00502023, 0x00000283  # sw t0 and lb t0, at the addresses beside them

    def cycles(*instructions):
        return ideal_cycles(np.array(instructions, np.uint32), width=20)

    assert cycles(*[increment] * 100) == 100
    assert cycles(*[constant] * 101) == 6
    assert cycles(*[(store, 64), (load_byte, 67)] * 10) == 20
    assert cycles(*[(store, 64), (load_byte, 68)] * 10) == 2
