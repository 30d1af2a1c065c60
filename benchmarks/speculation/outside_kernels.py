"""The share of decoding that goes to the target's passes, the draft's, and everything else."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from benchmarks.common import contest
from forecheck.backends.native import NativeBackend
from forecheck.backends.protocol import Logits, Row
from forecheck.sampling.host import HostSampler

_NUCLEUS: dict[str, Any] = {"temperature": 0.8, "top_p": 0.9, "top_k": 0, "min_p": 0, "seed": 0}
_NUCLEUS |= {"temperature_last": False}  # so that a GGUF file samples as safetensors do
_SETTINGS = {"greedy": {"temperature": 0}, "top-p 0.9": _NUCLEUS, "unfiltered": _NUCLEUS | {"top_p": 1}}


class Pass(NamedTuple):
    backend: NativeBackend
    started: float
    seconds: float


def main() -> None:
    parser = contest.common_arguments(__doc__)
    parser.add_argument("--vocabulary", type=int, default=150_000, help="a larger one to simulate for the sampler")
    arguments = parser.parse_args()
    engine, prompts = contest.load(arguments)
    passes: list[Pass] = []
    run = NativeBackend.run

    def timed_run(backend: NativeBackend, rows: Sequence[Row]) -> Logits:
        started, logits = time.perf_counter(), run(backend, rows)
        passes.append(Pass(backend, started, time.perf_counter() - started))
        return logits

    table = []
    for name, options in _SETTINGS.items():
        total = target = draft = 0.0
        wider = _WiderVocabulary(arguments.vocabulary)
        for prompt in (prompt for task, prompt in prompts if task != contest.EDITS):
            passes.clear()
            with mock.patch.object(NativeBackend, "run", timed_run), wider.recording():
                seconds = contest.forecheck(engine, max_tokens=arguments.max_tokens, **options)(prompt).decode_seconds
            last = passes[-1]
            decoding = [one for one in passes if one.started > last.started + last.seconds - seconds]
            total += seconds
            target += sum(one.seconds for one in decoding if one.backend is last.backend)
            draft += sum(one.seconds for one in decoding if one.backend is not last.backend)
        rest, extra = total - target - draft, wider.extra_seconds()
        shares = [target / total, draft / total, rest / total, (rest + extra) / (total + extra)]
        table.append([name, *(f"{share:.1%}" for share in shares)])
    contest.print_table(["", "Target", "Draft", "The rest", f"The rest, with {arguments.vocabulary:,} tokens"], table)


class _WiderVocabulary:
    """Replays some of the sampler's calls on the real logits, padded to `size` with copies capped at their best 1%."""

    _EVERY = 16

    def __init__(self, size: int) -> None:
        self._size = size
        self._count = 0
        self._calls: list[tuple[Any, HostSampler, Logits, Any]] = []

    def recording(self) -> Any:
        def recorded(method: Any) -> Any:
            def call(sampler: HostSampler, logits: Logits, row_input: Any) -> Any:
                self._count += 1
                if self._count % self._EVERY == 0:
                    self._calls.append((method, sampler, logits, row_input))
                return method(sampler, logits, row_input)

            return call

        methods = {name: recorded(getattr(HostSampler, name)) for name in ("_output", "_proposal")}
        return mock.patch.multiple(HostSampler, **methods)

    def extra_seconds(self) -> float:
        """What all the calls would have taken more."""
        extra = 0.0
        for method, sampler, logits, row_input in self._calls:
            wide = np.resize(logits, self._size)
            wide[logits.size :] = np.minimum(wide[logits.size :], np.quantile(logits, 0.99))
            for sign, row in ((-1, logits.copy()), (1, wide)):
                sampler.penalties.vocab_size = row.size
                started = time.perf_counter()
                method(sampler, row, row_input)
                extra += sign * (time.perf_counter() - started)
        return extra * self._EVERY


if __name__ == "__main__":
    main()
