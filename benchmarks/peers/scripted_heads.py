"""Decoding with a draft head of random weights, beside llama.cpp with the same files.

All the computation is real. Which guesses stand is scripted, in both engines at the same rates: each guess of one chain
stands with the same chance, which is set by the tokens that a pass is reported to give. No other branch ever stands.
"""

import argparse
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.common import contest, passes, peer
from forecheck import Engine
from forecheck.bench.speed import expected_tokens
from forecheck.sampling.host import HostSampler
from forecheck.sampling.rules import Proposal
from forecheck.sampling.sampler import SamplerOutput, SamplingInput

_GOLDEN = (math.sqrt(5) - 1) / 2


@contextmanager
def scripted(chance: float, longest: int, vocab_size: int) -> Iterator[None]:
    """The sampler does its work, and then its results are replaced. The head is told its true chance."""
    tokens, luck = random.Random(0), 0.5
    real_output, real_proposal = HostSampler._output, HostSampler._proposal

    def output(sampler: HostSampler, logits: Any, place: SamplingInput) -> SamplerOutput:
        nonlocal luck
        real_output(sampler, logits, place)
        if not place.path:  # Evenly spread, so that a short run has the right mean.
            luck = (luck + _GOLDEN) % 1
        stands = place.draft_tokens and len(place.path) < longest and luck < chance ** (len(place.path) + 1)
        return SamplerOutput(place.draft_tokens[0] if stands else tokens.randrange(vocab_size), None)

    def proposal(sampler: HostSampler, logits: Any, place: SamplingInput) -> Proposal:
        real_proposal(sampler, logits, place)
        return Proposal(np.array([tokens.randrange(vocab_size)]), np.array([chance * (len(place.path) < longest)]))

    with mock.patch.multiple(HostSampler, _output=output, _proposal=proposal):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, type=Path)
    parser.add_argument("--draft", type=Path, help="the head, unless it is inside the model")
    parser.add_argument("--programs", type=Path, required=True, help="the folder of llama-server")
    parser.add_argument("--kind", required=True, help="llama.cpp's name for it, such as mtp")
    parser.add_argument("--reported", type=float, nargs=2, required=True, metavar=("TOKENS", "GUESSES"))
    parser.add_argument("--lengths", type=int, nargs="+", required=True, help="the peer's chains; 0 is plain")
    parser.add_argument("--chains", type=int, nargs="*", default=[], help="fixed lengths for Forecheck, beside auto")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    reported, longest = arguments.reported[0], int(arguments.reported[1])
    chance = min((each / 1000 for each in range(1000)), key=lambda each: abs(expected_tokens(each, longest) - reported))
    engine = Engine(arguments.model, arguments.draft or "auto", threads=arguments.threads, shared_lookup=False)
    print(engine.info)
    prompt, drafting = (
        contest.Prompt(ids := passes.any_tokens(64), {}, ids),
        dict.fromkeys(["auto", *arguments.chains], 0.0),
    )

    def ours(speculation: Any) -> contest.Run:
        engine.clear_cache()
        with scripted(chance, longest, engine.info.vocab_size):
            result = engine.generate(
                ids, temperature=0, max_tokens=arguments.max_tokens, ignore_eos=True, speculation=speculation
            )
        drafting[speculation] += result.stats.draft_seconds
        return contest.run_of(result)

    def theirs(length: int) -> contest.Run:
        """One server at a time, for want of memory. Its luck is random, so only the time of a pass is taken from it."""
        rates = ",".join(str(chance**depth) for depth in range(1, length + 1))
        flags = ["--spec-type", f"draft-{arguments.kind}", "--spec-draft-n-max", length, "--spec-draft-p-min", 0]
        flags += ["--spec-synth-rates", rates, *(["-md", arguments.draft] if arguments.draft else [])]
        own = list(map(str, flags)) if length else []
        with peer.llama_server(
            arguments.programs, arguments.model, arguments.threads, arguments.max_tokens // 2, own
        ) as server:
            run = server(prompt)
        return replace(run, length=round(1 + run.passes * expected_tokens(chance, length)))

    runs: dict[Any, list[contest.Run]] = {}
    for _ in range(arguments.rounds):
        for length in arguments.lengths:
            runs.setdefault(f"llama.cpp, {length or 'plain'}", []).append(theirs(length))
        for speculation in drafting:
            runs.setdefault(speculation, []).append(ours(speculation))
    best, rows = max(contest.decode_speed(own) for name, own in runs.items() if name not in drafting), []
    for name, own in runs.items():
        speed, each = contest.decode_speed(own), sum(run.length - 1 for run in own) / sum(run.passes for run in own)
        share = f"{drafting[name] / sum(run.decode_seconds for run in own):.0%}" if name in drafting else ""
        rows.append(
            [f"Forecheck, {name}" if share else name, f"{speed:.1f}", f"{speed / best:.2f}", f"{each:.2f}", share]
        )
    contest.print_table(["Scripted", "Tokens/s", "Over the peer's best", "Tokens a pass", "Drafting's share"], rows)


if __name__ == "__main__":
    main()
