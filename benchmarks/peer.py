"""Drives llama.cpp's own programs."""

import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from contest import Contestant, Run

_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def llama_server(
    programs: Path, model: Path, threads: int, max_tokens: int, flags: Sequence[str]
) -> Iterator[Contestant]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [programs / "llama-server", "-m", model, "-t", threads, "-c", 4096, "-np", 1, "--cache-ram", 0]
    # Mapped weights could be paged out while the server waits for its turn.
    command += ["--load-mode", "none", "--host", "127.0.0.1", "--port", port, *flags]

    def ask(route: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{route}", data, {"Content-Type": "application/json"})
        with _LOOPBACK.open(request, timeout=600) as response:
            return json.load(response)

    def run(tokens: list[int]) -> Run:
        greedy = {"temperature": 0, "top_k": 1, "cache_prompt": False, "return_tokens": True}
        answer = ask("completion", {"prompt": tokens, "n_predict": max_tokens} | greedy)
        timings = answer["timings"]
        return Run(answer["tokens"], timings["prompt_n"], timings["prompt_ms"] / 1e3, timings["predicted_ms"] / 1e3)

    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + 120
            while True:
                try:
                    ask("health")
                    break
                except OSError:
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise SystemExit(f"llama-server did not start: {' '.join(map(str, command))}") from None
                    time.sleep(0.2)
            yield run
        finally:
            server.terminate()


def pass_seconds(programs: Path, model: Path, threads: int, rows: int) -> float:
    """The median time of a pass over an empty context, with the better of its two attention kernels.

    It computes logits for the last row only, which favours llama.cpp.
    """
    command = [programs / "llama-bench", "-m", model, "-t", threads, "-p", rows, "-n", 0, "-r", 5, "-fa", "0,1"]
    output = subprocess.run([*map(str, command), "-o", "json"], capture_output=True, check=True).stdout
    return float(min(sorted(test["samples_ns"])[2] for test in json.loads(output))) / 1e9
