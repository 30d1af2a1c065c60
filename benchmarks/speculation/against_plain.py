"""Speculation beside our own plain decoding: the planner, fixed lengths, and drafters that are always wrong."""

import json
import shutil
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.common import contest
from forecheck import Engine
from forecheck.bench.prompts import read_prompts
from forecheck.models.checkpoint import open_checkpoint


class WrongDrafter:
    """Always guesses token 0, which no answer holds."""

    def propose(self, tokens: Sequence[int], limit: int) -> list[int]:
        return [0] * limit


def write_wrong_model(draft: str, folder: Path) -> Path:
    """The draft with its vocabulary's rows shifted by one: it costs as much, and guesses nonsense."""
    checkpoint = open_checkpoint(draft)
    shutil.copytree(checkpoint.path, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    name = "model.embed_tokens.weight" if config["tie_word_embeddings"] else "lm_head.weight"
    tensor = checkpoint.tensors().get(name, config["vocab_size"], config["hidden_size"])
    rows = [row.tobytes() for _, chunk in tensor.chunks() for row in chunk]
    with (folder / tensor.path.name).open("r+b") as file:
        file.seek(tensor.offset)
        file.write(b"".join(rows[1:] + rows[:1]))
    return folder


def main() -> None:
    parser = contest.common_arguments(__doc__)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--lengths", type=int, nargs="*", default=[], help="fixed lengths to try")
    parser.add_argument("--also", nargs="*", default=[], choices=["rejection", "lookup", "wrong"])
    parser.add_argument("--languages", action="store_true", help="add prompts in four other languages")
    arguments = parser.parse_args()
    engine, prompts = contest.load(arguments)
    if arguments.languages:
        languages = read_prompts(Path(__file__).with_name("languages.jsonl"))
        prompts += [(each.task, contest.make_prompt(engine, each.checked(engine))) for each in languages]
    options: dict[str, Any] = {"temperature": arguments.temperature, "seed": 0, "max_tokens": arguments.max_tokens}

    def with_draft(draft: Path | None) -> contest.Contestant:
        other = Engine(arguments.model, draft, weights=arguments.weights, backend="native", threads=arguments.threads)
        return contest.forecheck(other, **options)

    contestants = {
        str(speculation): contest.forecheck(engine, speculation=speculation, **options)
        for speculation in ["off", "auto", *arguments.lengths]
    }
    if "rejection" in arguments.also:
        contestants["rejection"] = contest.forecheck(engine, accept="rejection", **options)
    if "lookup" in arguments.also:
        contestants["lookup alone"] = with_draft(None)
    if "wrong" in arguments.also:
        contestants["wrong drafter"] = contest.forecheck(engine, drafter=WrongDrafter(), **options)
        with tempfile.TemporaryDirectory() as folder:
            contestants["wrong model and lookup"] = with_draft(write_wrong_model(str(engine.info.draft), Path(folder)))
    runs = contest.compete(contestants, prompts, contest.warm_up_prompt(engine))
    contest.print_decoding(runs, prompts, baselines=["off"])
    equal, per_pass, waits = ["Equal to plain"], ["Tokens a pass, overall"], ["Mean seconds to first token"]
    for own in runs.values():
        counted = [run for run, (task, _) in zip(own, prompts, strict=True) if task not in contest.APART]
        equal.append(contest.count_equal(own, runs["off"]))
        per_pass.append(f"{sum(run.length - 1 for run in counted) / sum(run.passes for run in counted):.2f}")
        waits.append(f"{statistics.mean(run.prefill_seconds for run in own):.2f}")
    contest.print_table(["", *runs], [equal, per_pass, waits])


if __name__ == "__main__":
    main()
