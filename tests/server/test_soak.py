"""A short run of the soak, on the tiny models."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_mixed_requests_leave_the_server_as_it_was(tiny, sibling):
    flags = ["--model", tiny, "--draft", sibling, "--requests", "150", "--cache-gb", "0.001"]
    command = [sys.executable, "-m", "benchmarks.robustness.soak", *flags]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    counts = re.search(r"(\d+) served, (\d+) refused, (\d+) left", finished.stdout).groups()
    assert sum(map(int, counts)) == 150
    assert min(map(int, counts)) > 10
