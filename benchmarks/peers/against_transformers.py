"""Greedy decoding on the PyTorch backend, beside transformers' own plain and assisted generation."""

import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.common import contest
from forecheck import Engine
from forecheck.backends.torch.devices import DTYPES
from forecheck.bench.prompts import read_prompts


class Stopwatch:
    """A streamer for `generate`, which gives it the prompt and then the tokens of each pass."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def transformers(model: Any, max_tokens: int, assistant: Any = None) -> contest.Contestant:
    def run(asked: contest.Prompt) -> contest.Run:
        prompt, watch = torch.tensor([asked.tokens], device=model.device), Stopwatch()
        written = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            max_new_tokens=max_tokens,
            assistant_model=assistant,
            streamer=watch,
        )
        # Assisted generation's first pass may write several tokens. They all count, and its time does not.
        started, first, last = watch.times[0], watch.times[1], watch.times[-1]
        answer = written[0, len(asked.tokens) :].tolist()
        return contest.Run(answer, len(answer), len(asked.tokens), first - started, last - first)

    return run


def main() -> None:
    parser = contest.common_arguments(__doc__)
    parser.add_argument("--device", default="cpu")
    parser.set_defaults(weights="bf16", draft=contest.DRAFT)
    arguments = parser.parse_args()
    settings = {name: getattr(arguments, name) for name in ("model", "draft", "weights", "device", "threads")}
    engine = Engine(**settings, backend="torch")
    print(engine.info)
    chosen = (
        each for each in read_prompts(arguments.prompts) if not arguments.ids or each.id in arguments.ids.split(",")
    )
    prompts = [(each.task, contest.make_prompt(engine, each.checked(engine))) for each in chosen]
    torch.set_num_threads(arguments.threads)
    target, draft = (load_peer(name, engine) for name in (arguments.model, arguments.draft))
    greedy = {"temperature": 0, "max_tokens": arguments.max_tokens}
    contestants = {
        "transformers": transformers(target, arguments.max_tokens),
        "transformers assisted": transformers(target, arguments.max_tokens, draft),
        "Forecheck off": contest.forecheck(engine, speculation="off", **greedy),
        "Forecheck auto": contest.forecheck(engine, speculation="auto", **greedy),
    }
    runs = contest.compete(contestants, prompts, contest.warm_up_prompt(engine))

    contest.print_decoding(runs, prompts, baselines=["transformers"])
    rows = []
    for name, own in runs.items():
        prefill, decoding = sum(run.prefill_seconds for run in own), sum(run.decode_seconds for run in own)
        speed = sum(run.length for run in own) / (prefill + decoding)
        rows.append([name, f"{prefill / len(own):.2f}", f"{speed:.2f}", contest.count_equal(own, runs["transformers"])])
    contest.print_table(["", "Mean seconds to first token", "Tokens/s with prefill", "Equal to transformers"], rows)


def load_peer(name: str, engine: Engine) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=DTYPES[engine.info.weights])
    return model.to(engine.info.device)


if __name__ == "__main__":
    main()
