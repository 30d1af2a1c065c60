"""Checks an installed wheel: on each kernel path that this CPU has, a real model answers, and speculation is exact."""

import os
import sys
from importlib import resources

from forecheck import Engine, _core

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def main() -> None:
    if not (resources.files("forecheck.server") / "page" / "index.html").is_file():
        sys.exit("The chat page is missing.")
    for path in _core.kernel_paths():
        os.environ["FORECHECK_ISA"] = path
        with Engine(MODEL, None) as engine:
            plain = engine.generate(QUESTION, temperature=0, max_tokens=8, logprobs=1, speculation="off")
            guessed = engine.generate(
                QUESTION, temperature=0, max_tokens=8, logprobs=1, speculation=4, prediction=plain.text
            )
        print(f"{engine.info.kernel_path}: {plain.text!r}, {guessed.stats.accepted} guesses accepted", flush=True)
        if "Paris" not in plain.text or guessed.logprobs != plain.logprobs or not guessed.stats.accepted:
            sys.exit(f"The {path} kernels are wrong.")


if __name__ == "__main__":
    main()
