"""What one large request costs, at its usual size and at ten times that. Linux only.

Each case runs in a process of its own, under a cap on address space. The model is SmolLM2-135M with one of its layers
and a longer context, so that reading a prompt does not hide what else the request costs.
"""

import argparse
import contextlib
import json
import random
import resource
import string
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

import psutil
from tokenizers import Tokenizer

from benchmarks.common import contest, loopback
from forecheck import ContextLengthError, Engine

CONTEXT = 131_072
CAP_BYTES = 6 << 30
PROSE = "".join(path.read_text() for path in sorted(Path(__file__).parents[2].glob("docs/*.md")))
Figures = dict[str, float]


def text(size: int) -> str:
    return (PROSE * (size // len(PROSE) + 1))[:size]


def word(size: int) -> str:
    return "".join(random.Random(0).choices(string.ascii_lowercase, k=size))


def chat(content: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": content}]


@contextlib.contextmanager
def measuring(process: psutil.Process) -> Iterator[Figures]:
    """The block's time, how far the peak of memory rose above the level before it, and how much of that stays."""
    figures: Figures = {}
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    before, started, cpu_before = process.memory_info().rss, time.perf_counter(), sum(process.cpu_times()[:2])
    yield figures
    peak = int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10
    figures |= {"seconds": time.perf_counter() - started, "MB": (peak - before) / 1e6}
    figures["CPU seconds"] = sum(process.cpu_times()[:2]) - cpu_before
    figures["MB kept"] = (process.memory_info().rss - before) / 1e6


@contextlib.contextmanager
def serving(model: str, context: int = CONTEXT) -> Iterator[tuple[Callable[..., float], psutil.Process]]:
    """Gives a function that sends a request, notes the `times` of its reply's lines, and returns that of its end."""
    command = [sys.executable, "-m", "forecheck", "serve", "-m", model, "--draft", "none", "--context", context]
    with loopback.server(command) as address:

        def post(times: list[float] | None = None, path: str = "/v1/chat/completions", **fields: Any) -> float:
            with loopback.request(address + path, fields) as reply:
                for line in reply:
                    if times is not None and line.startswith(b"data"):
                        times.append(time.perf_counter())
            return time.perf_counter()

        post(messages=chat("Hi"), max_tokens=2)
        yield post, psutil.Process().children()[0]


def long_prompt(model: str, scale: int) -> Figures:
    engine, prompt = Engine(model, None, context=CONTEXT), chat(text(7_000_000 * scale))
    with measuring(psutil.Process()) as figures, contextlib.suppress(ContextLengthError):
        engine.generate(prompt)
    return figures


def long_prompt_served(model: str, scale: int) -> Figures:
    prompt = chat(text(7_000_000 * scale))
    with serving(model) as (post, process), measuring(process) as figures, contextlib.suppress(OSError):
        post(messages=prompt)
    return figures


def served_once(model: str, path: str = "/v1/chat/completions", **fields: Any) -> Figures:
    """A refusal ends the request as a reply does."""
    with serving(model) as (post, process), measuring(process) as figures:
        with contextlib.suppress(HTTPError):
            post(path=path, **fields)
        post(messages=chat("Hi"), max_tokens=1)  # It shows that the server is alive, and lets it tidy up.
    return figures


def tokenising_prose(model: str, scale: int) -> Figures:
    return served_once(model, "/tokenize", content=text(200_000 * scale))


def tokenising_one_word(model: str, scale: int) -> Figures:
    return served_once(model, "/tokenize", content=word(200_000 * scale))


def tokenising_digits_with_pieces(model: str, scale: int) -> Figures:
    """Each digit is a token, so no text of this size has more."""
    digits = "".join(random.Random(0).choices(string.digits, k=200_000 * scale))
    return served_once(model, "/tokenize", content=digits, with_pieces=True)


def tokenising_spaces(model: str, scale: int) -> Figures:
    """They fit the context, so they are tokenised to their end."""
    return served_once(model, "/tokenize", messages=chat(" " * 700_000 * scale))


def tiny_messages(model: str, scale: int) -> Figures:
    """Ten thousand fit the context, and ten times as many are refused."""
    exchange = [{"role": "assistant", "content": "a"}, *chat("a")]
    return served_once(model, messages=exchange * 5000 * scale, max_tokens=1)


def many_logprobs(model: str, scale: int) -> Figures:
    """At ten times the size, it is just within the limit."""
    return served_once(model, messages=chat("Hi"), n=128, top_logprobs=100, max_tokens=15 * scale, ignore_eos=True)


def six_prompts(model: str, scale: int) -> Figures:
    """Ten times as many, since ten times the size is past the limit on a body."""
    prompt, times = chat(text(1_500_000)), list[float]()
    with serving(model) as (post, process), ThreadPoolExecutor(6 * scale + 1) as clients:
        clients.submit(post, times=times, messages=chat("Hi"), stream=True, ignore_eos=True, max_tokens=100_000)
        with measuring(process) as figures:
            large = [clients.submit(post, messages=prompt) for _ in range(6 * scale)]
            time.sleep(1)
            sent = time.perf_counter()
            figures["short request"] = post(messages=chat("Hello"), max_tokens=1) - sent
            wait(large)
        end = time.perf_counter()
        process.kill()
    return figures | {"longest pause": max(b - a for a, b in pairwise([*times, end]))}


def many_answers_with_a_prediction(model: str, scale: int) -> Figures:
    prediction = {"type": "content", "content": text(200_000 * scale)}
    with serving(model) as (post, process), measuring(process) as figures:
        post(messages=chat("Hi"), n=128, max_tokens=4, prediction=prediction)
    return figures


def many_answers_to_a_cached_prompt(model: str, scale: int) -> Figures:
    prompt = chat(text(_size_of(model, 26_000 * scale)))
    with serving(model, CONTEXT * scale) as (post, process):
        post(messages=prompt, max_tokens=1)
        with measuring(process) as figures:
            post(messages=prompt, n=32, max_tokens=4)
    return figures


def many_answers_to_a_new_prompt(model: str, scale: int) -> Figures:
    prompt = chat(text(_size_of(model, 26_000 * scale)))
    with serving(model, CONTEXT * scale) as (post, process), measuring(process) as figures:
        post(messages=prompt, n=32, max_tokens=4)
    return figures


def next_turn(model: str, scale: int) -> Figures:
    engine = Engine(model, None, context=CONTEXT * scale)
    tokens = engine.encode(text(_size_of(model, 26_000 * scale)))
    engine.generate(tokens, max_tokens=1)
    other, times = engine.stream("Hi", ignore_eos=True), list[float]()
    turn = threading.Thread(target=engine.generate, args=[tokens], kwargs={"max_tokens": 8, "ignore_eos": True})
    with measuring(psutil.Process()) as figures:
        turn.start()
        while turn.is_alive() or len(times) < 2:
            times.append(time.perf_counter())
            next(other)
    return figures | {"longest pause": max(b - a for a, b in pairwise(times))}


def tokens_without_text(model: str, scale: int) -> Figures:
    engine = Engine(model, None, context=CONTEXT)
    options: Any = {"logit_bias": {1: 1e9}, "max_tokens": 5000 * scale, "speculation": 64}
    with measuring(psutil.Process()) as figures:
        engine.generate([1, 1], **options)
    return figures


def agent_tools(size: int) -> list[dict[str, Any]]:
    """About so many bytes of definitions, with no two schemas alike."""
    tools: list[dict[str, Any]] = []
    while len(json.dumps(tools)) < size:
        n = len(tools)
        edit = {"type": "object", "properties": {f"old{n}": {"type": "string"}, "new": {"type": "string"}}}
        kinds: list[Any] = [{"type": "string"}, {"type": "integer", "minimum": n}, {"type": "boolean"}]
        kinds += [{"type": "string", "enum": ["fast", f"slow{n}"]}, {"type": "array", "items": edit}]
        properties = {f"field{i}": kind | {"description": text(50 + n)} for i, kind in enumerate(kinds)}
        parameters = {"type": "object", "properties": properties, "required": ["field0"]}
        function = {"name": f"tool{n}", "description": text(300), "parameters": parameters}
        tools.append({"type": "function", "function": function})
    return tools


def repeated_tools(model: str, scale: int) -> Figures:
    tools = agent_tools(17_000 * scale)
    with serving(model) as (post, process):
        post(messages=chat("Hi"), tools=tools, max_tokens=1)
        with measuring(process) as figures:
            post(messages=chat("Hi"), tools=tools, max_tokens=1)
    return figures


CASES = [
    long_prompt,
    long_prompt_served,
    tokenising_prose,
    tokenising_one_word,
    tokenising_digits_with_pieces,
    tokenising_spaces,
    tiny_messages,
    many_logprobs,
    six_prompts,
    many_answers_with_a_prediction,
    many_answers_to_a_cached_prompt,
    many_answers_to_a_new_prompt,
    next_turn,
    tokens_without_text,
    repeated_tools,
]


def _size_of(model: str, tokens: int) -> int:
    return tokens * len(PROSE) // len(Tokenizer.from_file(f"{model}/tokenizer.json").encode(PROSE))


def write_model(folder: str) -> None:
    """A window keeps attention from growing with the prompt."""
    import transformers  # It would take a large part of the cases' address space.

    config = transformers.AutoConfig.from_pretrained(contest.DRAFT).to_dict()
    config |= {"num_hidden_layers": 1, "max_position_embeddings": 10 * CONTEXT, "sliding_window": 256}
    small = transformers.MistralConfig(**{key: config[key] for key in config.keys() - {"model_type"}})
    transformers.MistralForCausalLM.from_pretrained(contest.DRAFT, config=small).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(contest.DRAFT).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", nargs=3, metavar=("MODEL", "CASE", "SCALE"), help="run one case, in this process")
    if one := parser.parse_args().one:
        resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))
        print(json.dumps({case.__name__: case for case in CASES}[one[1]](one[0], int(one[2]))))
        return
    columns, rows = ["seconds", "CPU seconds", "MB", "MB kept", "longest pause", "short request"], []
    with tempfile.TemporaryDirectory() as model:
        write_model(model)
        for name, scale in ((case.__name__, scale) for case in CASES for scale in (1, 10)):
            found = json.loads(
                subprocess.check_output(
                    [sys.executable, "-m", "benchmarks.robustness.request_costs", "--one", model, name, str(scale)]
                )
            )
            rows.append([name, scale, *(f"{found[column]:.2f}" if column in found else "" for column in columns)])
    contest.print_table(["Case", "Scale", *columns], rows)


if __name__ == "__main__":
    main()
