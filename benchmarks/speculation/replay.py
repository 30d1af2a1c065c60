"""Simulates decoding on several machines, so that planners can be compared without a quiet one.

The engine's loop and its planner are real, and so are the draft's guesses. The target recites its recorded greedy
answers, and the clock advances only by the tables below. Answers and guesses are computed once, and kept in --folder.
"""

import argparse
import shelve
import time
from collections import defaultdict
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from benchmarks.common import contest
from forecheck import Engine
from forecheck.backends.native import NativeRuntime
from forecheck.backends.protocol import Logits, Row
from forecheck.bench.prompts import read_prompts
from forecheck.engine.decoding import loop
from forecheck.engine.scheduling import admission

_ROWS = (1, 2, 3, 4, 6, 7, 8, 16, 128)
_KEPT_LOGITS = 32


class Machine(NamedTuple):
    """Milliseconds for passes of `_ROWS` rows. Those of prefill, and the draft's past two rows, are estimates."""

    target: Sequence[float]
    draft: Sequence[float] = (3, 3.6, 4.3, 5.1, 7.6, 8.6, 9.4, 16, 125)
    cold_draft: float = 0.7  # more for the draft's first pass after the target's, which has emptied the CPU's caches
    step: float = 0.7  # more for each pass of the target


MACHINES = {
    # The targets' passes were measured on two Zen 3 cores.
    "3B, Q4_K_M": Machine((52, 53, 59, 72, 99, 122, 137, 253, 1700), cold_draft=2),
    "1.7B, Q4_K_M": Machine((29, 30, 34, 40, 56, 69, 76, 142, 980)),
    "1.7B, Q4_K_M, quick memory": Machine((22, 26, 34, 40, 56, 69, 76, 142, 980)),
    "1.7B, Q8_0": Machine((48, 49, 49, 51, 68, 76, 85, 167, 1300)),
    "experts": Machine((7.3, 11, 14, 16, 22, 25, 28, 49, 300)),
    # Not measured. The 1.7B at Q4_K_M: the 3-norm of reading 1.06 GB and a quarter of two cores' arithmetic.
    "8 cores, 60 GB/s": Machine(
        (17.7, 17.9, 18.2, 18.7, 20.2, 22, 23.1, 36.9, 245), (2, 2.1, 2.2, 2.3, 2.6, 2.8, 3, 4.6, 32)
    ),
}


@dataclass
class Clock:
    """Simulated time, and the real CPU time of the engine's own work."""

    machine: Machine
    noise: float
    seed: int
    now: float = 0.0
    python: float = 0.0
    is_cold: bool = True

    def __post_init__(self) -> None:
        self._random = np.random.default_rng(self.seed)

    def run(self, rows: int, is_draft: bool) -> None:
        machine = self.machine
        table, extra = (
            (machine.draft, machine.cold_draft * self.is_cold) if is_draft else (machine.target, machine.step)
        )
        milliseconds = float(np.interp(rows, _ROWS, table)) * max(1, rows / _ROWS[-1]) + extra
        self.now += 1e-3 * milliseconds * self._random.lognormal(0, self.noise)
        self.is_cold = not is_draft

    @contextmanager
    def counting(self, sign: int) -> Iterator[None]:
        started = time.thread_time()
        yield
        self.python += sign * (time.thread_time() - started)


class Replayed:
    """A backend that looks its logits up by the tokens so far."""

    clock: Clock
    is_draft = False

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.texts: list[tuple[int, ...]] = []  # each a prompt and its answer
        self._histories: defaultdict[int, list[tuple[int, ...]]] = defaultdict(list)  # by sequence, then slot

    def predict(self, history: tuple[int, ...]) -> tuple[Any, Any]:
        """Some ids, and their logits."""
        return [text[len(history)] for text in self.texts if text[:-1][: len(history)] == history][:1] or [0], 0

    def run(self, rows: Sequence[Row]) -> Logits:
        with self.clock.counting(-1):
            self.clock.run(len(rows), self.is_draft)
            logits = np.full((sum(row.wants_logits for row in rows), self.vocab_size), -100, np.float32)
            wanted = iter(logits)
            for token, sequence, parent, wants_logits in rows:
                slots = self._histories[sequence]
                slots.append((*(() if parent is None else slots[parent]), token))
                if wants_logits:
                    ids, values = self.predict(slots[-1])
                    next(wanted)[ids] = values
        return logits

    def keep(self, sequence: int, length: int, branch: Sequence[int] = ()) -> None:
        slots = self._histories[sequence]
        slots[length:] = [slots[slot] for slot in branch]

    def fork(self, source: int, sequence: int, length: int) -> None:
        self._histories[sequence] = self._histories[source][:length]

    def cache_bytes(self) -> int:
        return 0


class ReplayedDraft(Replayed):
    """Runs the real draft only after tokens that it has never seen."""

    is_draft = True
    is_useless = False  # whether its guesses are shifted by one id

    def __init__(self, real: Engine, memo: MutableMapping[str, Any]) -> None:
        super().__init__(real.info.vocab_size)
        self._real, self._memo = real, memo
        self._caches: defaultdict[int, Any] = defaultdict(real._models.target.kv_cache.new_sequence)

    def predict(self, history: tuple[int, ...]) -> tuple[Any, Any]:
        if (key := f"{self._real.info.model} {hash(history)}") not in self._memo:
            self._memo[key] = self._compute(history)
        ids, values = self._memo[key]
        return ids - self.is_useless, values

    def _compute(self, history: tuple[int, ...]) -> tuple[Any, Any]:
        cache = self._caches[max(range(len(self.texts)), key=lambda i: _common_length(self.texts[i], history))]
        del cache.tokens[_common_length(cache.tokens, history[:-1]) :]
        cache.backend.keep(cache.sequence, len(cache.tokens))
        unread = list(history[len(cache.tokens) :])
        (logits,) = cache.backend.run(cache.rows(unread, wants_logits=True))
        cache.extend(unread)
        ids = np.argpartition(logits, -_KEPT_LOGITS)[-_KEPT_LOGITS:]
        return ids, logits[ids]


def _common_length(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(1 for _ in takewhile(bool, map(eq, one, other)))


class Outcome(NamedTuple):
    speeds: list[float]  # tokens a second, for each batch
    speed: float
    python: float  # seconds for each step


class Replay:
    def __init__(self, arguments: argparse.Namespace, memo: MutableMapping[str, Any]) -> None:
        self._arguments = arguments
        self._draft = ReplayedDraft(Engine(arguments.draft, None, threads=arguments.threads), memo)
        self._target = Replayed(self._draft.vocab_size)
        engine = self._engine()
        self._prompts = [engine.encode(each.checked(engine)) for each in read_prompts(arguments.prompts)]
        keys = [f"{arguments.model} {arguments.max_tokens} {hash(tuple(prompt))}" for prompt in self._prompts]
        if not all(key in memo for key in keys):
            with Engine(arguments.model, None, threads=arguments.threads) as real:
                results = real.generate_batch(self._prompts, **self._options("off"))
            memo.update({key: result.token_ids for key, result in zip(keys, results, strict=True)})
        self._answers = [memo[key] for key in keys]
        self._target.texts = self._draft.texts = [(*a, *b) for a, b in zip(self._prompts, self._answers, strict=True)]

    def run(self, machine: Machine, speculation: Any, clients: int = 1, is_useless: bool = False) -> Outcome:
        """A new engine answers the prompts. Only steps in which all the clients are decoding count."""
        engine, real_step, seconds, tokens, python = self._engine(), loop.step, [0.0], [0], list[float]()
        Replayed.clock = clock = Clock(machine, self._arguments.noise, self._arguments.seed)
        self._draft.is_useless = is_useless

        def step(target: Any, requests: Sequence[Any], prefill_rows: int) -> None:
            is_counted = len(requests) == clients and not any(request.is_prefilling for request in requests)
            started, written, clock.python = clock.now, sum(len(request.tokens) for request in requests), 0
            with clock.counting(1):
                real_step(target, requests, prefill_rows)
            if is_counted:
                seconds[-1] += clock.now - started
                tokens[-1] += sum(len(request.tokens) for request in requests) - written
                python.append(clock.python)

        # Several clients go through the prompts twice, and one's request begins when another's ends.
        indexes = list(range(len(self._prompts)))
        with (
            mock.patch("time.perf_counter", lambda: clock.now),
            mock.patch.object(loop, "step", step),
            mock.patch.object(admission, "MAX_RUNNING", clients),
        ):
            for batch in [indexes * 2] if clients > 1 else [[index] for index in indexes]:
                if self._arguments.cold:
                    engine.clear_cache()
                prompts, salt = [self._prompts[index] for index in batch], str(batch) if self._arguments.cold else None
                results = engine.generate_batch(prompts, cache_salt=salt, **self._options(speculation))
                assert [result.token_ids for result in results] == [self._answers[index] for index in batch]
                seconds.append(0.0)
                tokens.append(0)
        speeds = [count / spent for count, spent in zip(tokens, seconds, strict=True) if count]
        return Outcome(speeds, sum(tokens) / sum(seconds), sum(python) / len(python))

    def _options(self, speculation: Any) -> dict[str, Any]:
        return {"temperature": 0, "max_tokens": self._arguments.max_tokens, "speculation": speculation}

    def _engine(self) -> Engine:
        with mock.patch.object(NativeRuntime, "load", side_effect=[self._draft, self._target]):
            return Engine(
                self._arguments.model, self._arguments.draft, backend="native", threads=1, shared_lookup=False
            )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="for the recorded answers and guesses")
    parser.add_argument("--model", default=contest.TARGET)
    parser.add_argument("--draft", default=contest.DRAFT, help="a model with the same tokenizer")
    parser.add_argument("--prompts", type=Path, help="as for `forecheck bench`")
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--threads", type=int, default=1, help="for recording")
    parser.add_argument("--lengths", type=int, nargs="+", default=[1, 2, 3, 4], help="fixed lengths to try")
    parser.add_argument("--noise", type=float, default=0.05, help="of each pass's time, relative")
    parser.add_argument("--seed", type=int, default=0, help="of that noise")
    parser.add_argument("--cold", action="store_true", help="let no request learn from an earlier one")
    return parser.parse_args()


def main() -> None:
    arguments, rows = parse_arguments(), []
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with shelve.open(arguments.folder / "replay") as memo:
        replay = Replay(arguments, memo)
        for name, machine in MACHINES.items():
            plain, auto = replay.run(machine, "off"), replay.run(machine, "auto")
            fixed, length = max((replay.run(machine, length).speed, length) for length in arguments.lengths)
            useless = replay.run(machine, "auto", is_useless=True)
            four = replay.run(machine, "auto", 4).speed / replay.run(machine, "off", 4).speed
            gains = _gain(auto, plain), f"{fixed / plain.speed:.3f} ({length})", _gain(useless, plain), f"{four:.3f}"
            rows.append([name, *gains, f"{1e3 * auto.python:.2f} ({1e3 * plain.python:.2f})"])
    heading = ["auto (worst)", "Best fixed chain (length)", "Useless draft (worst)", "Four clients"]
    contest.print_table(["Simulated, over plain", *heading, "Real ms of Python a step (plain)"], rows)


def _gain(outcome: Outcome, plain: Outcome) -> str:
    worst = min(own / other for own, other in zip(outcome.speeds, plain.speeds, strict=True))
    return f"{outcome.speed / plain.speed:.3f} ({worst:.2f})"


if __name__ == "__main__":
    main()
