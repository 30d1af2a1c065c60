"""Runs a batch of texts through a pooling model, one pass at a time."""

import asyncio
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from forecheck.backends.native import NativeBackend
from forecheck.checkpoints.tensors import Floats
from forecheck.engine.forking import fork_guard
from forecheck.engine.loading.pooling_plan import PASS_ROWS, PoolingPlan
from forecheck.engine.pooling.encoder import EncodedText

_sequence_ids = itertools.count()
_Result = TypeVar("_Result")


class PoolingRunner(NamedTuple):
    backend: Callable[[], NativeBackend]  # raises once the engine is closed
    plan: PoolingPlan

    def passes(self, texts: Sequence[EncodedText]) -> Iterator[Floats]:
        """Yields the outputs [texts, width] of each pass, in order. A text's output depends on that text alone."""
        batch, rows = list[EncodedText](), 0
        for text in texts:
            if batch and rows + len(text.tokens) > PASS_ROWS:
                yield from self._run(batch)
                batch, rows = [], 0
            batch.append(text)
            rows += len(text.tokens)
        if batch:
            yield from self._run(batch)

    def _run(self, texts: Sequence[EncodedText]) -> Iterator[Floats]:
        backend, sequences, rows = self.backend(), [next(_sequence_ids) for _ in texts], []
        for sequence, (tokens, *_) in zip(sequences, texts, strict=True):
            wanted = 0 if self.plan.pooling.mode == "cls" else len(tokens) - 1
            rows += [(token, sequence, i - 1 if i else None, i == wanted) for i, token in enumerate(tokens)]
        inputs = None
        if self.plan.checkpoint.architecture.token_types > 1:
            types = [np.arange(len(text.tokens)) >= text.second_start for text in texts]
            inputs = np.concatenate(types, dtype=np.float32)[:, None]
        step = PASS_ROWS if self.plan.is_chunked else len(rows)
        try:
            for start in range(0, len(rows), step):
                with fork_guard.busy():
                    outputs = self.backend().run_with_inputs(rows[start : start + step], inputs)
                yield outputs
        finally:
            for sequence in sequences:
                backend.keep(sequence, 0)


class Job(Generic[_Result]):
    """A checked and tokenised batch. Other callers' passes run between its own, so a large batch delays nobody long."""

    def __init__(self, passes: Iterator[Floats], finish: Callable[[list[Floats]], _Result]) -> None:
        self._passes, self._finish = passes, finish

    def run(self) -> _Result:
        return self._finish(list(self._passes))

    def __await__(self) -> Generator[Any, None, _Result]:
        return self._run_in_threads().__await__()

    async def _run_in_threads(self) -> _Result:
        outputs: list[Floats] = []
        while (found := await asyncio.to_thread(next, self._passes, None)) is not None:
            outputs.append(found)
        return self._finish(outputs)
