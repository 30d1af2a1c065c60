"""A flat list of gates, read from the BLIF that Yosys writes."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import NamedTuple

from forecheck_core.errors import CoreError
from forecheck_core.gates.cells import CELLS, FLIP_FLOP, FLIP_FLOP_AREA

_CONSTANTS = {"ZERO": "$false", "ONE": "$true"}


class Gate(NamedTuple):
    cell: str
    inputs: tuple[str, ...]
    output: str
    part: str  # The path of the instance that it is in.


class FlipFlop(NamedTuple):
    clock: str
    data: str
    output: str
    part: str


@dataclass
class Netlist:
    gates: list[Gate] = field(default_factory=list)
    flip_flops: list[FlipFlop] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)  # Each port's bit, and the net that drives it.
    aliases: dict[str, str] = field(default_factory=dict)  # Other names of nets.

    def areas(self) -> Counter[str]:
        """Each part's area, in two-input NAND gates."""
        areas: defaultdict[str, float] = defaultdict(float)
        for gate in self.gates:
            areas[gate.part] += CELLS[gate.cell].area
        for flip_flop in self.flip_flops:
            areas[flip_flop.part] += FLIP_FLOP_AREA
        return Counter({part: round(area) for part, area in areas.items()})

    def loads(self) -> dict[str, float]:
        loads: defaultdict[str, float] = defaultdict(float)
        for gate in self.gates:
            for net in gate.inputs:
                loads[net] += CELLS[gate.cell].effort
        for net in (*(flip_flop.data for flip_flop in self.flip_flops), *self.outputs.values()):
            loads[net] += 1
        return loads


def in_order(gates: Iterable[Gate]) -> list[Gate]:
    """Each gate after those that drive it."""
    drivers = {gate.output: gate for gate in gates}
    order = TopologicalSorter({net: gate.inputs for net, gate in drivers.items()}).static_order()
    return [drivers[net] for net in order if net in drivers]


def read_blif(text: str, top: str) -> Netlist:
    models: dict[str, list[list[str]]] = {}
    for words in map(str.split, text.splitlines()):
        if words[:1] == [".model"]:
            lines = models[words[1]] = []
        elif words[:1] in ([".subckt"], [".conn"], [".inputs"], [".outputs"]):
            lines.append(words)
        elif words[:1] == [".cname"]:
            lines[-1].append(f"name={words[1]}")

    flat, aliases = Netlist(), {}

    def add(model: str, part: str) -> None:
        def own(net: str) -> str:
            return net if net in _CONSTANTS.values() else part + net

        for directive, *words in models[model]:
            if directive == ".conn":
                aliases[own(words[1])] = own(words[0])
            if directive != ".subckt":
                continue
            kind, pins = words[0], dict(word.split("=", 1) for word in words[1:])
            name = pins.pop("name")
            if kind in CELLS:
                output = own(pins.pop("y"))
                flat.gates.append(Gate(kind, tuple(own(pins[pin]) for pin in sorted(pins)), output, part))
            elif kind in _CONSTANTS:
                aliases[own(pins["y"])] = _CONSTANTS[kind]
            elif kind == FLIP_FLOP:
                flat.flip_flops.append(FlipFlop(own(pins["C"]), own(pins["D"]), own(pins["Q"]), part))
            elif kind in models:
                inner, inputs = f"{part}{name}/", set(_ports(models[kind], ".inputs"))
                for pin, net in pins.items():
                    aliases.update({inner + pin: own(net)} if pin in inputs else {own(net): inner + pin})
                add(kind, inner)
            else:
                raise CoreError(f"Synthesis left a cell that is not a gate: {kind}.")

    def source(net: str) -> str:
        while net in aliases:
            net = aliases[net]
        return net

    add(top, "")
    return Netlist(
        [gate._replace(inputs=tuple(map(source, gate.inputs))) for gate in flat.gates],
        [each._replace(clock=source(each.clock), data=source(each.data)) for each in flat.flip_flops],
        _ports(models[top], ".inputs"),
        {port: source(port) for port in _ports(models[top], ".outputs")},
        {name: source(name) for name in aliases},
    )


def _ports(model: list[list[str]], directive: str) -> list[str]:
    return next(words[1:] for words in model if words[0] == directive)
