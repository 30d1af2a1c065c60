"""The whole engine on a pretended GPU, which knows what lies where and who waits for it."""

import time

import pytest
import torch

from forecheck import Engine
from forecheck.backends.torch.backend import TorchBackend
from forecheck.drafting.costs import CostCurve
from support.models import VOCAB_SIZE, write_tiny
from support.scripts import fix_costs, ids_of

PROMPT = ids_of("hello world, said the owl to the cat; ") * 5  # two passes of prefill
SHAPED = {"top_k": 9, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2, "logit_bias": {9: 1}, "logprobs": 3}
WAYS = {
    "plain": {"speculation": "off"},
    "greedy": {"temperature": 0},
    "chain": {"speculation": 3},
    "match": SHAPED,
    "rejection": SHAPED | {"accept": "rejection"},
    "threshold": SHAPED | {"accept": "threshold", "threshold": 0.2},
}
OPTIONS = {"seed": 2, "max_tokens": 16, "ignore_eos": True}


@pytest.fixture
def passes(monkeypatch):
    """For each pass of either model, how many rows of logits it gave."""
    counts = []

    def run(self, rows, real=TorchBackend.run):
        counts.append(sum(row.wants_logits for row in rows))
        return real(self, rows)

    monkeypatch.setattr(TorchBackend, "run", run)
    return counts


def test_the_pretence_notices(gpu):
    there = torch.ones(3, device=gpu.DEVICE) * 2
    assert there.device == gpu.DEVICE
    for mistake in (lambda: there + torch.ones(3), there.double, there.numpy):
        with pytest.raises(AssertionError):
            mistake()
    _ = bool(there[0]), there[there > 0], torch.ones(3).to(gpu.DEVICE)
    assert len(gpu.waits) == 3


@pytest.mark.parametrize(
    ("model", "way"), [*(("llama", way) for way in WAYS), ("mixed windows", "match"), ("alibi", "rejection")]
)
def test_a_pass_waits_once_for_a_few_numbers_a_row(zoo, gpu, passes, model, way):
    folders, options = (zoo(model), zoo(model, disturbance=0.1)), OPTIONS | WAYS[way]
    engine = fix_costs(Engine(*folders, device="cuda", threads=1))
    gpu.waits.clear(), passes.clear()
    result = engine.generate(PROMPT, **options)
    assert [name for name, _ in gpu.waits] == ["cpu" if rows else "synchronize" for rows in passes]
    assert all(size <= 16 * rows for (_, size), rows in zip(gpu.waits, passes, strict=True))
    assert result.stats.accepted or way == "plain"
    if "accept" not in options:
        assert (
            result.token_ids
            == Engine(*folders, backend="torch", device="cpu", threads=1).generate(PROMPT, **options).token_ids
        )


def test_a_pass_is_timed_up_to_its_end_on_the_device(tiny, sibling, gpu, passes, monkeypatch):
    """Here time passes only while someone waits for the GPU."""
    engine, timings = Engine(tiny, sibling, device="cuda", threads=1), []
    monkeypatch.setattr(time, "perf_counter", lambda: float(len(gpu.waits)))
    monkeypatch.setattr(CostCurve, "observe", lambda self, rows, seconds: timings.append(seconds))
    passes.clear()
    engine.generate(PROMPT, speculation=3, **OPTIONS)
    assert timings == [1] * len(passes)


@pytest.mark.parametrize("accept", ["match", "rejection"])
def test_either_vocabulary_may_be_padded(tiny, tmp_path, gpu, accept):
    padded = write_tiny(tmp_path, vocab_size=VOCAB_SIZE + 116)
    for target, draft in [(tiny, padded), (padded, tiny)]:
        engine = Engine(target, draft, device="cuda", threads=1)
        result = engine.generate(PROMPT[:9], accept=accept, temperature=3, speculation=2, **OPTIONS)
        assert result.stats.accepted > 0
        assert (max(result.token_ids) >= VOCAB_SIZE) == (target == padded)
