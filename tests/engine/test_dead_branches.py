"""What a conversation has left behind is evicted before anything that another request may still reuse."""

import random

import pytest

from forecheck import Engine
from support import internals
from support.models import END, write_tiny
from support.scripts import outcome

# The template's opening of an answer. As with `<think>`, the next turn lacks its end.
OPENING, THINK = [5, 6], [7, 8]
OPTIONS = {"seed": 3, "max_tokens": 3, "ignore_eos": True, "speculation": "off", "logit_bias": {END: -100}}


@pytest.fixture(scope="module", params=["llama", "gemma4_text", "qwen3_5_text"])
def model(request, tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model"), request.param, max_position_embeddings=4096)


@pytest.fixture(params=[None, "a"])
def salt(request):
    return request.param


class Chat:
    """A conversation in tokens, whose template drops thoughts."""

    def __init__(self, engine, salt, seed, preamble=()):
        self.engine, self.options, self._random = engine, OPTIONS | {"cache_salt": salt}, random.Random(seed)
        self.history = list(preamble) or self.message(140)
        self.system = self.history.copy()

    def message(self, length=6):
        return [*self._random.choices(range(10, 260), k=length), END]

    def send(self, **options):
        self.result = self.engine.generate(self.history + OPENING + THINK, **self.options | options)
        return self.result.stats.cached_tokens

    def ask(self, length=6, **options):
        """Sends a new question. Returns how many tokens of the earlier messages had to be computed again."""
        known = len(self.history)
        if known > len(self.system):
            self.history += OPENING + self.message()
        self.before_question = self.history.copy()
        self.history += self.message(length)
        return max(0, known - self.send(**options))

    def retry(self, **options):
        return max(0, len(self.history) - self.send(**options | {"seed": self._random.randrange(10**6)}))

    def edit(self, length=6, **options):
        self.history = self.before_question + self.message(length)
        return max(0, len(self.before_question) - self.send(**options))

    def use_tools(self, **options):
        """Thoughts stay through a loop of tool calls, and the next question drops them all."""
        kept, dropped = self.history, self.history.copy()
        for _ in range(3):
            output = self.message()
            self.history = kept = [*kept, *OPENING, *THINK, *self.result.token_ids, END, *output]
            dropped += [*OPENING, *self.message(), *output]
            self.send(**options)
        self.history = dropped
        self.ask(**options)


def chat_after_two_turns(engine, salt, seed, preamble=()):
    chat = Chat(engine, salt, seed, preamble)
    chat.ask()
    chat.ask()
    return chat


@pytest.mark.parametrize(("step", "salt"), [(Chat.ask, None), (Chat.ask, "a"), (Chat.retry, "a"), (Chat.edit, None)])
def test_a_long_conversation_displaces_neither_its_system_prompt_nor_another_chat(model, salt, step):
    engine = Engine(model, None, threads=1)
    waiting, busy = chat_after_two_turns(engine, salt, 1), chat_after_two_turns(engine, salt, 2)
    assert [step(busy, temperature=5) for _ in range(70)] == [0] * 70
    assert engine.status.cached_texts <= 20
    busy.send()
    assert outcome(busy.result) == outcome(Engine(model, None).generate(busy.history + OPENING + THINK, **OPTIONS))
    assert (waiting.ask(), Chat(engine, salt, 3, busy.system).ask()) == (0, 0)


def test_the_thoughts_of_a_loop_of_tool_calls_are_a_dead_branch(model, salt):
    engine = Engine(model, None, threads=1)
    waiting, busy = chat_after_two_turns(engine, salt, 1), chat_after_two_turns(engine, salt, 2)
    for _ in range(12):
        busy.use_tools()
    assert engine.status.cached_texts <= 20
    assert (waiting.ask(), Chat(engine, salt, 3, busy.system).ask()) == (0, 0)


@pytest.mark.parametrize(("shared_messages", "salt"), [(1, "a"), (2, None), (3, "a")])
def test_conversations_that_open_alike_take_turns_without_loss(model, salt, shared_messages):
    engine = Engine(model, None, threads=1)
    author = Chat(engine, salt, 0)
    preamble = author.system + [token for _ in range(shared_messages - 1) for token in author.message()]
    chats = [chat_after_two_turns(engine, salt, seed, preamble) for seed in range(1, 7)]
    assert [chat.ask() for _ in range(4) for chat in chats] == [0] * 24


def test_an_edit_of_a_long_message_needs_no_dead_branch(model, salt):
    engine = Engine(model, None, threads=1)
    editor, busy = chat_after_two_turns(engine, salt, 1), chat_after_two_turns(engine, salt, 2)
    editor.ask(400)
    for _ in range(10):
        busy.ask()
    assert editor.edit() == 0


def test_a_user_can_go_back_to_the_answer_before_a_retry(model, salt):
    chat = chat_after_two_turns(Engine(model, None, threads=1), salt, 1)
    answered = [*chat.history, *OPENING, *THINK, *chat.result.token_ids]
    chat.retry(temperature=5)
    chat.history = [*answered, END, *chat.message()]
    assert chat.send() >= len(answered) - 1


def test_a_preempted_answer_is_no_dead_branch(model, monkeypatch):
    engine = Engine(model, None, threads=1)
    chat, target, restored = chat_after_two_turns(engine, "a", 1), internals.kv_cache(engine), []
    prompt = chat.history + OPENING + THINK
    stream = engine.stream(prompt, **chat.options | {"max_tokens": 400, "temperature": 5})
    next(stream)
    chat.retry(temperature=5, max_tokens=350)  # The stream shares these passes until too much of it is unread.
    assert engine.status.preemptions == 1
    for _ in range(10):
        chat.retry(temperature=5)

    def check_out(cache, tokens, real=target.check_out):
        restored.append((real(cache, tokens), len(tokens)))
        return restored[-1][0]

    monkeypatch.setattr(target, "check_out", check_out)
    assert len(list(stream)) == 399
    ((length, wanted),) = restored
    assert length == wanted > len(prompt)


@pytest.mark.parametrize(("step", "salt"), [(Chat.ask, "a"), (Chat.edit, None)])
def test_dead_branches_go_first_when_memory_is_short(model, salt, step):
    def recomputed_and_budget(thoughts, **arguments):
        engine = Engine(model, None, threads=1, context=700, **arguments)
        waiting, busy = chat_after_two_turns(engine, salt, 1), chat_after_two_turns(engine, salt, 2)
        for _ in range(thoughts):
            step(busy, max_tokens=200, temperature=5)
        size, spec = engine.status.cache_bytes, internals.kv_cache(engine).spec
        return (waiting.ask(), Chat(engine, salt, 3, busy.system).ask()), size + spec.size(700) + spec.headroom

    _, budget = recomputed_and_budget(1)
    assert recomputed_and_budget(7, cache_gb=budget / 1e9)[0] == (0, 0)


def test_dead_branches_go_first_on_disk(model, tmp_path):
    def converse(folder, thoughts, gigabytes):
        with Engine(model, None, threads=1, prompt_cache=folder, prompt_cache_gb=gigabytes) as engine:
            waiting, busy = chat_after_two_turns(engine, "a", 1), chat_after_two_turns(engine, "a", 2)
            for _ in range(thoughts):
                busy.ask(max_tokens=130)
                internals.flush_disk_cache(engine)
        return waiting, sum(path.stat().st_size for path in folder.glob("*/*"))

    _, size = converse(tmp_path / "roomy", 3, 10)
    waiting, _ = converse(tmp_path / "tight", 10, 1.2 * size / 1e9)
    with Engine(model, None, threads=1, prompt_cache=tmp_path / "tight") as waiting.engine:
        assert waiting.ask() < 64


@pytest.mark.parametrize("guessing_salt", ["a", "b"])
def test_a_right_guess_kills_the_same_branches_as_a_wrong_one(model, guessing_salt):
    def counts(is_right):
        engine = Engine(model, None, threads=1)
        victim, seen = chat_after_two_turns(engine, "a", 1), []
        known = len(victim.before_question) + 2
        guess = [*victim.history[:known], victim.history[known] if is_right else 9, 9, END, *OPENING, *THINK]
        for seed in range(12):
            options = {"cache_salt": guessing_salt, "logit_bias": {20 + seed: 1e4}}
            result = engine.generate(guess, **OPTIONS | options)
            dead = len(internals.kv_cache(engine).dead_branches)
            seen.append((result.stats.cached_tokens, engine.status.cached_texts, engine.status.cache_bytes, dead))
        return seen, victim.retry()

    seen, lost = counts(is_right=True)
    assert (seen, lost) == counts(is_right=False)
    assert (lost == 0) == (guessing_salt == "b")
