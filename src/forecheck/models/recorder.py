"""Records a pass into a graph. An `int` named for an array is a value of that graph."""

from collections.abc import Mapping

from forecheck._core import Graph
from forecheck.models.rope import Rope
from forecheck.models.weights import Weights


class Recorder:
    def __init__(self, graph: Graph, weights: Weights, width: int) -> None:
        self.graph = graph
        self.weights = weights
        self.width = width  # of the hidden state
        self._angles: dict[tuple[float, ...], int] = {}

    def project(self, x: int, width: int, outputs: Mapping[str, int], bias: bool) -> list[int]:
        """Applies each named linear layer to `x` [rows, width]. Those of one format share a product."""
        results = []
        for matrix, members in self.weights.stacks(outputs, width):
            stacked, start = self.graph.linear(x, matrix), 0
            if bias:
                shift = [value for name in members for value in self.weights.vector(f"{name}.bias", outputs[name])]
                stacked = self.graph.affine(stacked, [1.0] * len(shift), shift)
            for name in members:
                results.append(self.graph.columns(stacked, start, outputs[name]))
                start += outputs[name]
        return results

    def scale(self, hidden: int, factor: float) -> int:
        return hidden if factor == 1 else self.graph.affine(hidden, [factor] * self.width, [0.0] * self.width)

    def rotate(self, heads: int, rope: Rope) -> int:
        """The angles are computed once in a pass, however many layers share them."""
        if rope.frequencies not in self._angles:
            self._angles[rope.frequencies] = self.graph.angles(rope.frequencies)
        return self.graph.rotate(heads, self._angles[rope.frequencies])
