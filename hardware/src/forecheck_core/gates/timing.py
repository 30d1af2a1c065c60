"""Static timing: the longest path under each clock."""

import re
from collections import defaultdict
from dataclasses import dataclass

from forecheck_core.gates import cells
from forecheck_core.gates.netlist import Gate, Netlist, in_order

MEMORY = "memory"
_MEMORY_PORT = re.compile(r"(?P<port>.*(?:fetches|load|loads)(?:__\d+)?)__(?:address|row|word|rights)\[")


@dataclass(frozen=True)
class CriticalPath:
    delay: float  # In FO4, with the flip-flops at its ends.
    gates: int
    memory_accesses: int
    start: str
    end: str


class Timing:
    """Memory lies outside the netlist, so a fixed delay joins each port's address to its answer."""

    def __init__(self, netlist: Netlist) -> None:
        self._netlist = netlist
        self._loads = netlist.loads()
        self._gates = in_order([*netlist.gates, *memory_ports(netlist)])

    def paths(self, launching_clock: str) -> dict[str, CriticalPath]:
        """The longest path to each capturing clock."""
        # When each net settles, then the gates, memory accesses and start of the path that makes it so late.
        arrivals = {
            each.output: (cells.CLOCK_TO_OUTPUT + cells.drive_delay(self._loads[each.output]), 0, 0, each.output)
            for each in self._netlist.flip_flops
            if each.clock == launching_clock
        }
        for gate in self._gates:
            if reached := [arrivals[net] for net in gate.inputs if net in arrivals]:
                time, gates, accesses, start = max(reached)
                time, is_access = time + delay_of(gate, self._loads[gate.output]), gate.cell == MEMORY
                arrivals[gate.output] = time, gates + (not is_access), accesses + is_access, start

        ends = [(each.clock, each.data, each.output) for each in self._netlist.flip_flops]
        ends += [
            ("slow_clock", net, port) for port, net in self._netlist.outputs.items() if port.startswith("stores__")
        ]
        paths = defaultdict(list)
        for clock, net, name in ends:
            if net in arrivals:
                time, gates, accesses, start = arrivals[net]
                paths[clock].append(CriticalPath(time + cells.SETUP, gates, accesses, start, name))
        return {clock: max(found, key=lambda path: path.delay) for clock, found in paths.items()}


def memory_ports(netlist: Netlist) -> list[Gate]:
    """One for each bit of an answer, with the port's address as its inputs."""
    addresses = defaultdict(list)
    for name, net in netlist.outputs.items():
        if match := _MEMORY_PORT.match(name):
            addresses[match["port"]].append(net)
    answers = filter(None, map(_MEMORY_PORT.match, netlist.inputs))
    return [Gate(MEMORY, tuple(addresses[match["port"]]), match.string, "") for match in answers]


def delay_of(gate: Gate, load: float) -> float:
    return cells.MEMORY_ACCESS + cells.drive_delay(load) if gate.cell == MEMORY else cells.CELLS[gate.cell].delay(load)


def critical_paths(netlist: Netlist) -> tuple[CriticalPath, CriticalPath]:
    """Those of the fast clock and the slow one. A path from either domain to the other has one fast cycle."""
    timing = Timing(netlist)
    from_fast, from_slow = timing.paths("fast_clock"), timing.paths("slow_clock")
    fast = [from_fast["fast_clock"], from_fast["slow_clock"], from_slow["fast_clock"]]
    return max(fast, key=lambda path: path.delay), from_slow["slow_clock"]
