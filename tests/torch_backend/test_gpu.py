"""The whole engine on a simulated GPU, which tracks each tensor's device and each call that would wait for it."""

import time
from types import SimpleNamespace

import pytest
import torch

from forecheck import Engine, ModelError
from forecheck.backends.costs import CostTable
from forecheck.backends.torch import devices
from forecheck.backends.torch.backend import TorchBackend
from support import internals
from support.models import VOCAB_SIZE, write_tiny
from support.scripts import fix_costs, ids_of

PROMPT = ids_of("hello world, said the owl to the cat; ") * 5
SHAPED = {"top_k": 9, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2, "logit_bias": {9: 1}, "logprobs": 3}
WAYS = {
    "plain": {"speculation": "off"},
    "greedy": {"temperature": 0},
    "chain": {"speculation": 3},
    "match": SHAPED,
    "temperature last": SHAPED | {"temperature": 0.8, "temperature_last": True},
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


def test_the_simulated_gpu_notices_mistakes_and_waits(gpu):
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
    internals.kv_cache(engine).spec.prefill_rows = 128  # two passes of prefill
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


@pytest.mark.parametrize(
    ("model", "has_graphs"),
    [("llama", True), ("mixed windows", True), ("chunks", True), ("dynamic rope", False), ("one key head", False)],
)
def test_short_passes_are_replayed_unless_a_model_waits_or_has_its_own_attention(zoo, gpu, model, has_graphs):
    folders, calls = (zoo(model), zoo(model, disturbance=0.1)), []
    engine = fix_costs(Engine(*folders, device="cuda", threads=1))
    internals.torch_model(engine).register_forward_hook(lambda *arguments: calls.append(1))
    result = engine.generate(PROMPT[:20], logprobs=0, **OPTIONS)
    assert bool(calls) != has_graphs
    on_cpu = Engine(folders[0], None, backend="torch", device="cpu", threads=1)
    expected = on_cpu.generate(PROMPT[:20], logprobs=0, speculation="off", **OPTIONS).logprobs
    assert [each.logprob for each in result.logprobs] == pytest.approx([each.logprob for each in expected], abs=3e-4)


def test_graphs_that_change_the_output_are_dropped(tiny, gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    assert internals.target(Engine(tiny, None, device="cuda", threads=1)).backend.graphs is None


def test_a_masked_pass_copies_no_keys(tiny, monkeypatch):
    shared = []

    def attend(query, key, *rest, real=torch.nn.functional.scaled_dot_product_attention, **options):
        shared.append(key.untyped_storage().data_ptr())
        return real(query, key, *rest, **options)

    engine = Engine(tiny, None, backend="torch", device="cpu", threads=1)
    engine.generate(PROMPT[:9], max_tokens=1)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    engine.generate(PROMPT[:15], max_tokens=1)
    caches = [cache for _, cache in internals.torch_sequences(engine).values()]
    assert shared
    assert set(shared) <= {buffer.data_ptr() for cache in caches for buffer in cache.buffers()}


def test_a_pass_is_timed_up_to_its_end_on_the_device(tiny, sibling, gpu, passes, monkeypatch):
    """Here time passes only while someone waits for the GPU."""
    engine, timings = Engine(tiny, sibling, device="cuda", threads=1), []
    monkeypatch.setattr(time, "perf_counter", lambda: float(len(gpu.waits)))
    monkeypatch.setattr(CostTable, "record", lambda self, rows, seconds: timings.append(seconds) or seconds)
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


@pytest.mark.parametrize(("weights", "expected"), [("bf16", [1, 0]), ("f32", [0, 0, 0, 1])])
def test_a_long_prompt_takes_few_passes(zoo, gpu, passes, weights, expected):
    """The draft reads the prompt after the target's first pass."""
    folder = zoo("llama", max_position_embeddings=1024)
    engine = Engine(folder, folder, weights=weights, device="cuda", threads=1)
    passes.clear()
    next(engine.stream((PROMPT * 9)[:600], speculation=1))
    assert passes == expected


def test_no_kernel_has_its_first_use_in_a_timed_pass(tiny, sibling, gpu, monkeypatch):
    used, real = set(), type(gpu).__torch_function__

    def note(self, function, *rest):
        used.add(function.__name__)
        return real(self, function, *rest)

    monkeypatch.setattr(type(gpu), "__torch_function__", note)
    engine = Engine(tiny, sibling, device="cuda", threads=1)
    at_load = set(used)
    assert not internals.torch_sequences(engine)
    for way in WAYS.values():
        fix_costs(engine).generate(PROMPT[:9], **OPTIONS | way)
    # These kernels move an accepted branch, which is not timed.
    assert used - at_load <= {"index_select", "narrow", "copy_"}


def test_attention_never_goes_through_cudnn(tiny, gpu, monkeypatch):
    allowed = []

    def attend(*arguments, real=torch.nn.functional.scaled_dot_product_attention, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return real(*arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    Engine(tiny, None, device="cuda", threads=1).generate(PROMPT[:9], max_tokens=2)
    assert set(allowed) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_loading_reads_no_position_that_a_model_lacks(zoo, gpu):
    assert not internals.target(Engine(zoo("table by slot"), None, device="cuda", threads=1)).supports_trees


def test_the_self_check_allows_for_tf32(zoo, gpu, monkeypatch):
    """As on CUDA, only some sizes of product lose their last 13 bits."""

    def linear(layer, rows):
        if rows.shape[-2] % 2:
            rows = rows.half().float()
        return torch.nn.functional.linear(rows, layer.weight, layer.bias)

    folder = zoo("llama", num_hidden_layers=12)
    monkeypatch.setattr(torch.nn.Linear, "forward", linear)
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    assert internals.target(Engine(folder, None, device="cuda", threads=1)).supports_trees


def test_a_gpu_that_is_full_or_taken(monkeypatch):
    def refuse(device):
        raise torch.AcceleratorError("CUDA error: out of memory\nCUDA kernel errors might be reported later.")

    monkeypatch.setattr(torch.cuda, "mem_get_info", refuse)
    with pytest.raises(ModelError, match=r"cannot use cuda:0 \(CUDA error: out of memory\). Free it"):
        devices.available_memory(torch.device("cuda:0"))
    with pytest.raises(ModelError, match="out of memory"), devices.inference_mode():
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
