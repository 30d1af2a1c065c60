"""A forked child can use its parent's engine, or is told why not."""

import os
import signal
import threading

import pytest

from forecheck import Engine, ForecheckError, Result
from forecheck.engine import forking
from support.scripts import outcome
from support.structures import SCHEMA

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
OPTIONS = {"seed": 3, "max_tokens": 12, "ignore_eos": True, "logprobs": 2}


def holds_in_a_child(check):
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)  # A child that hangs ends itself.
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


def test_an_idle_engine_and_a_stream_that_is_half_read(engine):
    expected, stream = outcome(engine.generate("hello", **OPTIONS)), engine.stream("hello", **OPTIONS)
    first = next(stream)
    assert holds_in_a_child(lambda: outcome(engine.generate("hello", **OPTIONS)) == expected)
    assert holds_in_a_child(lambda: outcome(Result.from_chunks([first, *stream])) == expected)


def test_a_busy_engine(engine):
    expected, is_done, answers = outcome(engine.generate("hello", **OPTIONS)), threading.Event(), set()

    def work():
        while not is_done.is_set():
            engine.generate("a", json_schema=SCHEMA, max_tokens=5)
            answers.add(tuple(engine.generate("world", **OPTIONS | {"max_tokens": 400}).token_ids))

    def works_alone():
        return outcome(engine.generate("hello", **OPTIONS)) == expected and not engine.status.running

    others = [threading.Thread(target=work) for _ in range(2)]
    for thread in others:
        thread.start()
    try:
        assert all(holds_in_a_child(works_alone) for _ in range(40))
    finally:
        is_done.set()
        for thread in others:
            thread.join()
    assert len(answers) == 1


def test_a_pass_that_does_not_end_leaves_the_child_a_clear_error(engine, tiny, monkeypatch):
    entered, released = threading.Event(), threading.Event()

    class Stuck:
        def propose(self, tokens, limit):
            entered.set()
            released.wait(60)
            return []

    def gets_the_error():
        with pytest.raises(ForecheckError, match=r"forked.*new Engine"):
            engine.generate("hello", **OPTIONS)
        return Engine(tiny, None).generate("hello", **OPTIONS).token_ids

    monkeypatch.setattr(forking, "MAX_WAIT_SECONDS", 0.05)
    thread = threading.Thread(target=engine.generate, args=["hello"], kwargs=OPTIONS | {"drafter": Stuck()})
    thread.start()
    try:
        assert entered.wait(60) and holds_in_a_child(gets_the_error)
    finally:
        released.set()
        thread.join()
    assert engine.generate("hello", **OPTIONS).token_ids


def test_a_generator_of_prompts_holds_up_no_fork(engine):
    entered, released = threading.Event(), threading.Event()

    def prompts():
        entered.set()
        released.wait(60)
        yield "hello"

    thread = threading.Thread(target=engine.generate_batch, args=[prompts()], kwargs=OPTIONS)
    thread.start()
    try:
        assert entered.wait(60) and holds_in_a_child(lambda: engine.generate("hello", **OPTIONS))
    finally:
        released.set()
        thread.join()


def test_a_drafter_may_fork(engine):
    class Forking:
        def propose(self, tokens, limit):
            return [7] if holds_in_a_child(lambda: not forking.fork_guard.unsafe_forks) else []

    assert engine.generate("hello", drafter=Forking(), speculation=1, **OPTIONS | {"max_tokens": 3}).stats.drafted
