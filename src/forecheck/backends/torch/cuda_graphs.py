"""Piecewise CUDA graphs, which replay a short pass without the Python that would take most of its time.

A graph fixes its shapes and addresses, and a KV cache has neither fixed. So the graphs cover what lies between one
layer's attention and the next, and attention runs outside them. One capture then serves every sequence and length.
"""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forecheck.backends.torch.attention import attend
from forecheck.backends.torch.cache import AttentionSpan, SlotCache

# A pass is padded to the next of these. More sizes would gain little, since so few rows are bound by memory.
_GRAPH_ROWS = (1, 4, 16, 64)
MAX_GRAPH_ROWS = _GRAPH_ROWS[-1]

# Calls a model on tokens [rows] with a cache and further arguments, and returns the logits [rows, vocabulary].
CallModel = Callable[..., Tensor]


class _NotCapturableError(Exception):
    pass


class _Attention(NamedTuple):
    """One call of attention, with the tensors that the graph before it writes and the graph after it reads."""

    layer: int  # of the cache, which several calls may share
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float | None
    output: Tensor


class _RecordingCache(SlotCache):
    """Stores nothing, and hands a layer's new keys and values straight back."""

    def __init__(self, spans: Sequence[AttentionSpan]) -> None:
        super().__init__(spans)
        self.updates: dict[int, tuple[Tensor, Tensor]] = {}

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self.updates.setdefault(layer_idx, (key_states, value_states))

    def layer_of(self, key: Tensor, value: Tensor) -> int:
        for layer, (cached_key, cached_value) in self.updates.items():
            if cached_key is key and cached_value is value:
                return layer
        raise _NotCapturableError("it transforms its cached keys before it attends to them")


class _CapturedPass:
    """The graphs for one number of rows."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self._inputs = torch.zeros(2, rows, dtype=torch.int64, device=device)  # the tokens, and their positions
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._attentions: list[_Attention] = []

    def trace(self, call: CallModel, spans: Sequence[AttentionSpan], mask: Tensor, split: Callable[[], None]) -> None:
        """Runs the model without its attention, and calls `split` wherever that would run."""
        cache, self._attentions = _RecordingCache(spans), []

        def skip_attention(query: Tensor, key: Tensor, value: Tensor, own_mask: Tensor, scale: float | None) -> Tensor:
            if own_mask is not mask:
                raise _NotCapturableError("it changes its attention mask")
            output = query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])
            self._attentions.append(_Attention(cache.layer_of(key, value), query, key, value, scale, output))
            split()
            return output

        tokens, positions = self._inputs
        self._logits = call(
            tokens, cache, position_ids=positions[None], attention_mask=mask, attend_instead=skip_attention
        )
        if not cache.updates or {attention.layer for attention in self._attentions} != set(cache.updates):
            raise _NotCapturableError("its attention is its own code")

    def capture(self, call: CallModel, spans: Sequence[AttentionSpan], dtype: torch.dtype, pool: Any) -> None:
        def begin() -> None:
            self._graphs.append(torch.cuda.CUDAGraph())
            # Other threads may be using the GPU meanwhile.
            self._graphs[-1].capture_begin(pool, capture_error_mode="thread_local")

        def split() -> None:
            self._graphs[-1].capture_end()
            begin()

        rows = self._inputs.shape[1]
        mask = self._inputs.new_zeros(1, 1, rows, rows, dtype=dtype)
        # A capture that fails can leave CUDA unusable, so a rehearsal looks for trouble first, and loads the kernels.
        with _refusing_waits():
            self.trace(call, spans, mask, lambda: None)
        with _without_garbage_collection():
            begin()
            try:
                self.trace(call, spans, mask, split)
            finally:
                self._graphs[-1].capture_end()

    def replay(self, inputs: Tensor, cache: SlotCache, masks: Sequence[Tensor | None]) -> Tensor:
        rows, visible = inputs.shape[1], {}
        self._inputs[:, :rows] = inputs
        for graph, (layer, query, key, value, scale, output) in zip(self._graphs, self._attentions, strict=False):
            graph.replay()
            if layer not in visible:
                visible[layer] = cache.update(key.narrow(2, 0, rows), value.narrow(2, 0, rows), layer)
            keys, values = visible[layer]
            output.narrow(1, 0, rows).copy_(attend(query.narrow(2, 0, rows), keys, values, masks[layer], scale))
        self._graphs[-1].replay()
        return self._logits[:rows].to(torch.float32, copy=True)  # The next replay overwrites the original.


class CudaGraphs:
    def __init__(self, passes: Mapping[int, _CapturedPass]) -> None:
        self._passes = passes

    def run(self, inputs: Tensor, cache: SlotCache, masks: Sequence[Tensor | None]) -> Tensor:
        """The logits for `inputs`, which are tokens over positions [2, rows]. `masks` has one for each cache layer."""
        size = next(size for size in _GRAPH_ROWS if size >= inputs.shape[1])
        return self._passes[size].replay(inputs, cache, masks)


def capture_graphs(
    call: CallModel, spans: Sequence[AttentionSpan], device: torch.device, dtype: torch.dtype
) -> CudaGraphs | str:
    """A model's graphs, or the reason why it can have none."""
    passes = {rows: _CapturedPass(rows, device) for rows in reversed(_GRAPH_ROWS)}
    try:
        with _side_stream(device) as pool:
            for captured in passes.values():  # The largest is first, so that the others can reuse its memory.
                captured.capture(call, spans, dtype, pool)
    except _NotCapturableError as reason:
        return str(reason)
    except Exception as cause:  # A model may reject the extra argument, or the graphs may not fit in memory.
        return f"capturing them failed ({cause!r:.200})"
    return CudaGraphs(passes)


@contextmanager
def _side_stream(device: torch.device) -> Iterator[Any]:
    """CUDA cannot capture its default stream. Yields a memory pool for the graphs to share."""
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):  # type: ignore[no-untyped-call]
        try:
            yield torch.cuda.graph_pool_handle()
        finally:
            torch.cuda.synchronize(device)


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """Raises if this thread waits for the GPU. PyTorch's own mode for that would raise in every other thread too."""
    thread, messages, mode = threading.get_ident(), [], torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *rest, **more: messages.append((threading.get_ident(), str(message)))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if any(source == thread and "called a synchronizing" in message for source, message in messages):
        raise _NotCapturableError("its code waits for the GPU in the middle of a pass")


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Freeing another model's graphs is not allowed during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
