"""What an architecture's file says: how its files name things, what its settings mean, and its pass."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from forecheck.checkpoints.gguf.layout import GgufLayout
from forecheck.checkpoints.gguf.metadata import Metadata
from forecheck.checkpoints.gguf.settings import GgufSettings
from forecheck.checkpoints.tensors import Tensor
from forecheck.models.config import Config
from forecheck.models.experts import MixtureOfExperts
from forecheck.models.layers import Layer, LayerGroup
from forecheck.models.recorder import Recorder


class KnownDraft(NamedTuple):
    """A small model's Hub ids and size."""

    chat: str
    base: str
    parameters: float


class Architecture(ABC):
    """An instance is one model's shape. A setting that would change the arithmetic is never ignored."""

    model_type: ClassVar[str]
    # The type of a checkpoint that holds this as its `text_config`, beside towers that text does not pass through.
    multimodal_type: ClassVar[str | None] = None
    defaults: ClassVar[Mapping[str, Any]]  # what transformers assumes of a key that a config leaves out
    implements: ClassVar[tuple[str, ...]] = ()  # those of the `FIXED` settings that it reads itself
    gguf: ClassVar[GgufLayout]
    ships_head: ClassVar[bool] = False  # whether it is published with an MTP block
    # A family is known by a token and its id, so that folders and fine-tunes are too.
    siblings: ClassVar[Mapping[tuple[str, int], KnownDraft]] = {}

    context: int
    hidden_size: int
    layers: list[Layer]
    embedding_scale = 1.0
    mxfp4_parameters = 0  # those that its safetensors store so

    def __init__(self, config: Config) -> None:
        self.vocab_size = config.size("vocab_size")
        self.tied_head = config.flag("tie_word_embeddings")

    @abstractmethod
    def record(self, net: Recorder) -> int:
        """Records one pass, and returns its logits [wanted rows, vocabulary].

        It sets the recorder's `tables`, and exposes its `states`.
        """

    @classmethod
    @abstractmethod
    def from_gguf(cls, keys: GgufSettings) -> dict[str, Any]:
        """The settings as config.json would have them. Keys that are left unread are refused, unless they are off."""

    @classmethod
    def restate_gguf(cls, metadata: Metadata) -> Metadata:
        """Another converter's file, as llama.cpp's would have written it."""
        return metadata

    @classmethod
    def restate_safetensors(cls, tensors: Iterable[Tensor]) -> Iterable[Tensor]:
        """The language model's tensors, under the names that `record` asks for."""
        return tensors

    @property
    def caching_layers(self) -> int:
        return len(self.layers)

    @property
    def vocabulary_parameters(self) -> int:
        return self.vocab_size * self.hidden_size * (1 if self.tied_head else 2)

    @property
    def parameters(self) -> int:
        parts = (count * part.parameters(self.hidden_size) for layer, count in self._counts.items() for part in layer)
        return self.vocabulary_parameters + sum(parts)

    @property
    def active_parameters(self) -> int:
        """Those that one row reads. Of the vocabulary's, that is the head."""
        resting = self.expert_parameters(lambda part: part.total - part.active)
        return self.parameters - resting - self.vocabulary_parameters + self.vocab_size * self.hidden_size

    @property
    def has_experts(self) -> bool:
        return any(isinstance(part, MixtureOfExperts) for _, part in self._counts)

    @property
    def layer_groups(self) -> list[LayerGroup]:
        """One for each window."""
        groups: dict[int | None, LayerGroup] = {}
        for layer, count in self._counts.items():
            own = layer.mixer.cache
            total = groups.get(own.window, LayerGroup())
            groups[own.window] = LayerGroup(
                total.bytes_per_token + count * own.bytes_per_token,
                own.window,
                total.state_bytes + count * own.state_bytes,
                total.int8_saving + count * own.int8_saving,
            )
        return list(groups.values())

    def expert_parameters(self, each_layer: Callable[[MixtureOfExperts], int]) -> int:
        """Of so many experts in each layer that has any."""
        return sum(
            count * each_layer(part) * part.expert_parameters(self.hidden_size)
            for (_, part), count in self._counts.items()
            if isinstance(part, MixtureOfExperts)
        )

    @cached_property
    def _counts(self) -> Counter[Layer]:
        """Layers that are alike count together, so that a corrupt config with millions is soon refused."""
        return Counter(self.layers)

    def live_rows(self, net: Recorder, hidden: int, index: int) -> int:
        """Only the wanted rows go on after the last mixer that caches anything, unless a draft head reads more."""
        return net.wanted_rows(hidden) if index >= max(self.caching_layers - 1, net.whole_states) else hidden
