"""What every architecture builds on. An `int` named for an array is a value of the graph."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from forecheck.backends.native._core import Graph
from forecheck.backends.native.weights import Weights
from forecheck.checkpoints.config import ModelConfig


class Architecture(ABC):
    def __init__(self, graph: Graph, weights: Weights, config: ModelConfig) -> None:
        self.graph = graph
        self.weights = weights
        self.config = config

    @abstractmethod
    def record(self) -> int:
        """Records one pass, and returns its logits [wanted rows, vocabulary]."""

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

    def live_rows(self, hidden: int, layer: int) -> int:
        """Nothing is cached after the last layer's attention, so only the wanted rows go on from there."""
        return self.graph.wanted_rows(hidden) if layer == self.config.layers - 1 else hidden
