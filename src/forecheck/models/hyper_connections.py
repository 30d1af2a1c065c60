"""Hyper-connections: several residual streams, side by side in one value [rows, count * width]."""

import functools
from dataclasses import dataclass

from forecheck.models.layers import RmsNorm
from forecheck.models.recorder import Recorder


@dataclass(frozen=True)
class HyperConnections:
    """A block reads a gated mean of the normalised streams, and its output is added to each with a gain of 0 to 2."""

    count: int
    rank: int  # of the two matrices that compute the gates
    norm: RmsNorm

    def parameters(self, width: int) -> int:
        """Of one block's connections."""
        return (2 * self.rank + self.count) * self.count * width

    def repeat(self, net: Recorder, x: int) -> int:
        return functools.reduce(net.graph.concat, [x] * self.count)

    def split(self, net: Recorder, hidden: int) -> list[int]:
        return [net.graph.columns(hidden, index * net.width, net.width) for index in range(self.count)]

    def mean(self, net: Recorder, hidden: int) -> int:
        return net.scale(functools.reduce(net.graph.add, self.split(net, hidden)), 1 / self.count)

    def normalise(self, net: Recorder, hidden: int, name: str) -> int:
        """Normalises each stream alone, with weights of its own."""
        weight = [self.norm.offset + value for value in net.weights.vector(f"{name}.weight", self.count * net.width)]
        normed = net.graph.rms_norm(hidden, [1.0] * net.width, self.norm.epsilon)
        return net.graph.affine(normed, weight, [0.0] * len(weight))

    def read(self, net: Recorder, hidden: int, name: str, has_gains: bool = True) -> list[int]:
        """Returns a block's input [rows, width] and, with `has_gains`, the gains [rows, count] for `write`."""
        graph, wide = net.graph, self.count * net.width
        normed, outputs = self.normalise(net, hidden, f"{name}.hc_norm"), {f"{name}.input_mix_weight_down": self.rank}
        if has_gains:
            outputs[f"{name}.block_inject_weight"] = self.count
        projected = net.project(normed, wide, outputs, False, f"{name}.down_and_inject")
        low, *gains = (net.scale(part, 1 / self.count, graph.width(part)) for part in projected)
        gates = graph.sigmoid(net.linear(graph.silu(low), self.rank, f"{name}.input_mix_weight_up", wide))
        gains = [net.scale(graph.sigmoid(each), 2, self.count) for each in gains]
        return [self.mean(net, graph.multiply(gates, normed)), *gains]

    def write(self, net: Recorder, hidden: int, output: int, gains: int) -> int:
        return net.graph.add(hidden, net.graph.multiply(self.repeat(net, output), gains))
