"""What a kind of draft head says: how its files look, whether it fits a target, and its passes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from forecheck import checks
from forecheck.checkpoints.gguf.layout import GgufLayout
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.errors import ModelError
from forecheck.models.architecture import Architecture
from forecheck.models.architectures import configure
from forecheck.models.architectures.llama import Llama
from forecheck.models.config import Config
from forecheck.models.heads.recorder import HeadRecorder
from forecheck.models.layers import Attention, LayerGroup

# The stages of a program. The first is the target's pass.
DRAFT_STAGE, BIAS_STAGE = 1, 2


class Head(ABC):
    """It caches in the target's own pass and pages, so it is never behind, whatever the cache has been through."""

    kind: str  # as users know it
    gguf: ClassVar[GgufLayout]
    target_layers: Sequence[int]  # the `Recorder.states` that it reads for every token
    may_copy_tables: ClassVar[bool] = False  # whether its files may hold the target's
    remembered = 0  # the width of the hidden state that it keeps for each token
    block: Sequence[int | None] = ()  # of a head that guesses a block in one pass: its tokens, with None for the root
    guesses = 0  # from that block's last rows
    has_bias = False  # whether a further stage gives what the previous token adds to a block's logits

    def __init__(self, config: Config, target: Architecture, backbone: type[Llama]) -> None:
        self.name, self.target = config.model, target
        self.backbone = configure(backbone, config.values, config.model)
        self.width = self.backbone.hidden_size
        key, vocab_size = "draft_vocab_size", self.backbone.vocab_size
        self.outputs = checks.integer(key, config.values.get(key, vocab_size), 1, vocab_size)  # tokens that it scores
        self.require_same("the vocabulary's size", vocab_size, target.vocab_size)

    @classmethod
    @abstractmethod
    def from_gguf(cls, keys: GgufSettings) -> dict[str, Any]:
        """As `Architecture.from_gguf`."""

    @classmethod
    def gguf_layout(cls, config: Mapping[str, Any]) -> GgufLayout:
        return cls.gguf

    @abstractmethod
    def record_context(self, net: HeadRecorder) -> None:
        """What the target's pass caches for it."""

    @abstractmethod
    def record(self, net: HeadRecorder) -> int:
        """Its own stages. Each gives [wanted rows, the target's vocabulary]."""

    @property
    def takes_shortlist(self) -> bool:
        """Whether row i of the LM head scores token i, so that a shortlist of token ids can select rows."""
        return self.outputs == self.target.vocab_size

    @property
    def attentions(self) -> list[Attention]:
        return [mixer for mixer, _ in self.backbone.layers if isinstance(mixer, Attention)]

    @property
    def parameters(self) -> int:
        """But for any table that the target may share with it."""
        inputs = max(2, len(self.target_layers)) * self.target.hidden_size * self.width
        return self.backbone.parameters - self.backbone.vocabulary_parameters + inputs + self.own_tables

    @property
    def active_parameters(self) -> int:
        """Those of its layers that one row reads."""
        return self.backbone.active_parameters - self.backbone.vocab_size * self.width

    @property
    def own_tables(self) -> int:
        shares_output = (self.outputs, self.width) == (self.target.vocab_size, self.target.hidden_size)
        return 0 if shares_output else self.outputs * self.width

    @property
    def layer_groups(self) -> list[LayerGroup]:
        """Under a target that can be cut back anywhere, it too keeps every token."""
        own = [*self.backbone.layer_groups, LayerGroup(4 * self.remembered, 2)]
        frees_pages = any(group.window for group in self.target.layer_groups)
        return [group if frees_pages else group._replace(window=None) for group in own if group.bytes_per_token]

    def require_same(self, what: str, expected: object, found: object) -> None:
        if expected != found:
            raise ModelError(
                f"{self.name} is a draft head for another model. It needs {what} to be {expected}, not {found}."
            )

    def read_layers(self, config: Config, key: str, offset: int) -> list[int]:
        """As `Recorder.states`, from a list whose numbers are lower by `offset`."""
        count, listed = len(self.target.layers), config.values.get(key)
        if not (isinstance(listed, list) and 0 < len(listed) <= 64):
            raise checks.refusal(key, "a list of up to 64 layers", listed)
        layers = [checks.integer(f"Each of {key}", layer, -offset) + offset for layer in listed]
        self.require_same("the number of layers", config.values.get("num_target_layers", count), count)
        if max(layers) > count:
            self.require_same("the number of layers", f"at least {max(layers)}", count)
        return layers

    def logits(self, net: HeadRecorder, hidden: int) -> int:
        return net.graph.linear_listed(net.wanted_rows(hidden), net.tables[1])

    def output_order(self, net: HeadRecorder) -> NDArray[np.intp] | None:
        """The row order that sorts a shuffled full vocabulary by token id, as a shortlist needs. Otherwise None."""
        if self.outputs < self.target.vocab_size or not ("d2t" in net.weights or "model.d2t" in net.weights):
            return None
        order = np.argsort(self._draft_to_target(net))
        return None if np.array_equal(order, np.arange(self.outputs)) else order

    def in_vocabulary(self, net: HeadRecorder, logits: int) -> int:
        """Scatters the logits of a reduced draft vocabulary to the target's token ids."""
        size = self.target.vocab_size
        return logits if self.outputs == size else net.graph.scatter(logits, self._draft_to_target(net).tolist(), size)

    def _draft_to_target(self, net: HeadRecorder) -> NDArray[np.intp]:
        """The token id of each output. GGUF's `d2t` stores the ids, and safetensors' each id minus its index."""
        if "d2t" in net.weights:
            ids = net.weights.ids("d2t", self.outputs)
        else:
            ids = net.weights.ids("model.d2t", self.outputs) + np.arange(self.outputs)
        if ids.min() < 0 or ids.max() >= self.target.vocab_size or np.unique(ids).size < ids.size:
            raise ModelError(f"In {self.name}, d2t does not list distinct tokens of the vocabulary.")
        return ids
