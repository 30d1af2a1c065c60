"""Token ids of GGUF files against the original tokenizer's, and their perplexity beside llama.cpp's.

Exits with 1 if any id differs, or a perplexity by more than 1%.
"""

import argparse
import math
import re
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.common import contest
from forecheck.backends.native import NativeRuntime
from forecheck.backends.protocol import Backend, Row
from forecheck.models.checkpoint import open_checkpoint
from forecheck.models.weights import STORED

_TOLERANCE = 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="GGUF files of one model")
    parser.add_argument("--original", required=True, help="the Hub id or folder that they were converted from")
    parser.add_argument("--text", type=Path, required=True, help="plain text in UTF-8")
    parser.add_argument("--programs", type=Path, required=True, help="the folder of llama-perplexity")
    parser.add_argument("--context", type=int, default=512, help="tokens in a chunk")
    parser.add_argument("--chunks", type=int, default=16, help="at most this many")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--int8-cache", action="store_true", help="add the change that an 8-bit KV cache makes")
    arguments = parser.parse_args()
    # llama.cpp keeps line endings as they are, and drops one line feed at the end.
    text = arguments.text.read_bytes().decode().removesuffix("\n")
    expected_ids = open_checkpoint(arguments.original).tokenizer.encode(text).ids

    rows, all_agree = [], True
    for file in arguments.files:
        checkpoint = open_checkpoint(file)
        ids, start = checkpoint.tokenizer.encode(text).ids, checkpoint.tokenizer.encode("").ids
        count = min(arguments.chunks, len(ids) // arguments.context)
        if count < 2:
            raise SystemExit(f"{arguments.text} has {len(ids)} tokens, and llama.cpp needs two whole chunks.")
        chunks = np.reshape(ids[: count * arguments.context], (count, -1)).tolist()
        chunks = [start + chunk[len(start) :] for chunk in chunks]
        ours, *with_int8 = (
            perplexity(NativeRuntime(arguments.threads, dtype).load(checkpoint, STORED), chunks)
            for dtype in (["f16", "int8"] if arguments.int8_cache else ["f16"])
        )
        theirs = peer_perplexity(arguments, checkpoint.path, count)
        same_ids, difference = ids == expected_ids, ours / theirs - 1
        all_agree &= same_ids and abs(difference) <= _TOLERANCE
        verdict = f"{len(ids)} equal" if same_ids else "differ"
        rows.append([checkpoint.gguf_format, verdict, f"{ours:.3f}", f"{theirs:.3f}", f"{difference:+.2%}"])
        rows[-1] += [f"{own:.3f} ({own / ours - 1:+.2%})" for own in with_int8]
    heading = ["Format", "Ids", "Forecheck", "llama.cpp", "Difference"]
    contest.print_table(heading + ["With an 8-bit cache"] * arguments.int8_cache, rows)
    raise SystemExit(0 if all_agree else 1)


def perplexity(backend: Backend, chunks: list[list[int]]) -> float:
    """As llama-perplexity does it: each chunk is read afresh, and only its second half is scored."""
    losses = []
    for chunk in chunks:
        half = len(chunk) // 2
        rows = [Row(token, 0, slot - 1 if slot else None, slot >= half) for slot, token in enumerate(chunk[:-1])]
        for logits, following in zip(backend.run(rows), chunk[half + 1 :], strict=True):
            shifted = logits.astype(np.float64) - logits.max()
            losses.append(math.log(np.exp(shifted).sum()) - shifted[following])
        backend.keep(0, 0)
    return math.exp(np.mean(losses))


def peer_perplexity(arguments: argparse.Namespace, model: Path, chunks: int) -> float:
    command = [arguments.programs / "llama-perplexity", "-m", model, "-f", arguments.text, "--no-escape"]
    command += ["-c", arguments.context, "--chunks", chunks, "-t", arguments.threads]
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if (estimate := re.search(r"Final estimate: PPL = ([\d.]+)", finished.stdout + finished.stderr)) is None:
        raise SystemExit(f"llama-perplexity gave no result:\n{finished.stderr[-1000:]}")
    return float(estimate[1])


if __name__ == "__main__":
    main()
