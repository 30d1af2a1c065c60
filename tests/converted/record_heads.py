"""Puts tiny random heads and their targets through llama.cpp's converter, and saves them with its draft tokens.

From `tests`:

    python -m converted.record_heads LLAMA_CPP_SOURCE ITS_PROGRAMS
"""

import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from converted import record

HERE = Path(__file__).parent / "heads"
PROMPT, PASSES = [0, *range(20, 260, 3)], 5
_SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
# llama.cpp's assistant sees two tokens fewer of a full window than transformers' does.
_GEMMA = record.CASES["gemma4-edge"][1] | {"vocab_size": 272, "vocab_size_per_layer_input": 272, "sliding_window": 128}
# The target's settings, llama.cpp's name for the kind of head, and the draft length.
CASES = {
    "mtp": (record.CASES["qwen35"][1], "mtp", 3),
    "mtp-experts": (record.CASES["qwen35moe"][1], "mtp", 3),
    "mtp-streams": (record.CASES["qwen4exp"][1] | {"ple_embed_dim": 32, "indexer_budget": 256}, "mtp", 3),
    "assistant": (_GEMMA, "mtp", 3),
    "dflash": ({"num_hidden_layers": 4}, "dflash", 4),
    "dspark": ({"num_hidden_layers": 4}, "dspark", 5),
    "eagle3": ({}, "eagle3", 3),
}


def llama_cpp_drafts(programs, log, *flags):
    """Each token that llama-server drafts, with its probability among the top ten."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [programs / "llama-server", "--port", port, "-t", 1, "-c", 256, "-np", 1, "-fa", "off", "-v", *flags]
    with log.open("wb") as output, subprocess.Popen(list(map(str, command)), stdout=output, stderr=output) as server:
        try:
            client = httpx.Client(
                base_url=f"http://127.0.0.1:{port}", transport=httpx.HTTPTransport(retries=6), timeout=60
            )
            while client.get("/health").status_code != 200:
                time.sleep(0.1)
            body = {"prompt": PROMPT, "n_predict": 14, "temperature": 0}
            client.post("/completion", json=body)
        finally:
            server.terminate()
    found = re.findall(r"draft candidate +0, pos +\d+: +(\d+) \( *([\d.]+)\)", log.read_text(errors="replace"))
    return [(int(token), float(probability)) for token, probability in found]


def main(source, programs, names):
    from support.heads import Pair  # Imported late, so that reading `CASES` does not import torch.

    HERE.mkdir(exist_ok=True)
    for name in names or CASES:
        (settings, kind, length), model, head = CASES[name], HERE / f"{name}.target.gguf", HERE / f"{name}.gguf"
        with tempfile.TemporaryDirectory() as scratch:
            pair = Pair(Path(scratch), name, **_SMALL | settings)
            record.add_tokenizer(pair.model, "gemma" if name == "assistant" else name)
            for file in ("tokenizer.json", "tokenizer_config.json") if name == "assistant" else ():
                shutil.copy(pair.model / file, pair.draft)
            if name == "mtp-streams":
                record.write_config_as_published(pair.model, "qwen4exp")
            record.run_converter(source, pair.model, model)
            flags = ["--mtp"] if pair.draft == pair.model else ["--target-model-dir", pair.model]
            record.run_converter(source, pair.draft, head, *flags)
            flags = ["-m", model, "-md", head, "--spec-type", f"draft-{kind}", "--spec-draft-n-max", length]
            guesses = llama_cpp_drafts(programs, Path(scratch) / "log", *flags, "--spec-draft-p-min", 0)
        head.with_suffix(".json").write_text(json.dumps(guesses[: PASSES * length]) + "\n")
        print(name, len(guesses), "guesses", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
