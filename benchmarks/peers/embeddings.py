"""Embedding speed beside sentence-transformers and llama-server: one short query, and many chunks of mixed length."""

import argparse
import contextlib
import importlib
import json
import random
import shlex
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.common import contest, loopback
from forecheck import Engine

Embedder = Callable[[list[str]], ArrayLike]

_QUERY_WORDS, _QUERIES = 8, 50


def cut_into_chunks(words: list[str], count: int, engine: Engine) -> list[str]:
    """Runs of 10 to 180 words from random places, each of which fits the model."""
    choices, chunks = random.Random(0), list[str]()
    while len(chunks) < count:
        start = choices.randrange(len(words) - 180)
        chunk = " ".join(words[start : start + choices.randint(10, 180)])
        if len(engine.encode(chunk)) < engine.info.context:
            chunks.append(chunk)
    return chunks


def through_server(address: str, texts: list[str]) -> ArrayLike:
    with loopback.request(f"{address}/v1/embeddings", {"input": texts}) as response:
        return [each["embedding"] for each in json.load(response)["data"]]


def seconds(embed: Embedder, texts: list[str]) -> tuple[float, ArrayLike]:
    started = time.perf_counter()
    vectors = embed(texts)
    return time.perf_counter() - started, vectors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--peer", action="append", default=[], help="a llama-server, then its model and flags")
    parser.add_argument("--text", type=Path, required=True, help="a file of prose to cut the chunks from")
    parser.add_argument("--chunks", type=int, default=1000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    importlib.import_module("torch").set_num_threads(arguments.threads)
    reference = importlib.import_module("sentence_transformers").SentenceTransformer(arguments.model, device="cpu")
    engine = Engine(arguments.model, threads=arguments.threads)
    chunks = cut_into_chunks(arguments.text.read_text("utf-8").split(), arguments.chunks, engine)
    queries = [" ".join(chunk.split()[:_QUERY_WORDS]) for chunk in chunks[:_QUERIES]]
    servers = {line: [*shlex.split(line), "--embeddings"] for line in arguments.peer}
    servers["Forecheck's server"] = [sys.executable, "-m", "forecheck", "serve", "-m", arguments.model]
    with contextlib.ExitStack() as stack:
        embedders: dict[str, Embedder] = {"sentence-transformers": reference.encode}
        for name, command in servers.items():
            address = stack.enter_context(loopback.server([*command, "-t", arguments.threads]))
            embedders[name] = partial(through_server, address)
        embedders["Forecheck"] = lambda texts: engine.embed(texts).vectors
        short, long, vectors = (
            {name: list[float]() for name in embedders},
            {name: list[float]() for name in embedders},
            {},
        )
        for _ in range(arguments.rounds):
            for name, embed in embedders.items():
                time.sleep(0.3)  # The last contestant's threads stop spinning.
                short[name] += [seconds(embed, [query])[0] for query in queries]
                elapsed, vectors[name] = seconds(embed, chunks)
                long[name].append(elapsed)
    units = {name: np.divide(each, np.linalg.norm(each, axis=1, keepdims=True)) for name, each in vectors.items()}
    print(f"{len(chunks)} chunks, {engine.embed(chunks[:100]).prompt_tokens / 100:.0f} tokens on average")
    contest.print_table(
        ["", "One query, ms", "Chunks per second", "Lowest cosine with sentence-transformers"],
        [
            [
                name,
                f"{1e3 * statistics.median(short[name]):.2f}",
                f"{len(chunks) / statistics.median(long[name]):.1f}",
                f"{(units[name] * units['sentence-transformers']).sum(1).min():.5f}",
            ]
            for name in embedders
        ],
    )


if __name__ == "__main__":
    main()
