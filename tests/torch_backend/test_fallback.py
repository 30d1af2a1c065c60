"""Finding a GPU never fails a model that runs natively. The GPU is the simulated one."""

import functools
import gc
import sys
import weakref

import pytest
import torch
import transformers

import forecheck
from forecheck import Engine, ModelError, OptionError
from forecheck.backends.torch import devices
from forecheck.checkpoints.source import Source
from forecheck.engine.loading import backend_choice, torch_platform
from support.models import edited_copy, write_tiny

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


@pytest.fixture
def loads(gpu, monkeypatch):
    """Makes "auto" find the GPU, and lists a weak reference to each model that PyTorch loads."""
    models = []

    def load_model(*arguments, real=torch_platform.load_model):
        model = real(*arguments)
        models.append(weakref.ref(model))
        return model

    monkeypatch.setattr(backend_choice, "_may_have_gpu", lambda: True)
    monkeypatch.setattr(torch_platform, "load_model", load_model)
    return models


def assert_runs_natively(models, reason, **arguments):
    engine, native = (Engine(*models, backend=backend, threads=1, **arguments) for backend in ("auto", "native"))
    assert (engine.info.backend, engine.info.device, engine.info.weights) == ("native", "cpu", "q8_0")
    assert (engine.info.draft, engine.info.context) == (native.info.draft, native.info.context)
    assert engine.info.backend_note.startswith("The GPU is not used: ")
    assert reason in engine.info.backend_note
    assert engine.generate("hello", **GREEDY).token_ids == native.generate("hello", **GREEDY).token_ids


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "qwen3_5_moe_text", "lfm2"])
def test_a_recurrent_target_or_draft_runs_natively(tiny, tiny_of, loads, architecture):
    folder = tiny_of(architecture)
    for models in [(folder, "auto"), (tiny, folder)]:
        assert_runs_natively(models, "cannot roll back")
        assert forecheck.pull(*models).weights == "q8_0"
    assert not loads
    for explicit in ({"device": "cuda"}, {"backend": "torch"}):
        with pytest.raises(ModelError, match="cannot roll back"):
            Engine(folder, None, **explicit)


def test_gpt_oss_with_its_quantization_config_runs_natively(tiny_of, tmp_path, loads):
    folder = edited_copy(tiny_of("gpt_oss"), tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert_runs_natively((folder, None), "quantization_config")
    assert forecheck.pull(folder, None).weights == "q8_0"


def test_a_model_that_is_too_large_for_the_gpu_runs_natively(tiny, loads, monkeypatch):
    assert forecheck.pull(tiny, None).weights == "f32"
    monkeypatch.setattr(devices, "available_memory", lambda device: 10**6)
    assert_runs_natively((tiny, None), "GB is available")
    assert forecheck.pull(tiny, None).weights == "q8_0"
    assert not loads
    with pytest.raises(ModelError, match="GB is available"):
        Engine(tiny, None, device="cuda")


def test_a_named_draft_and_the_cache_must_fit_the_gpu_too(tiny, tmp_path, loads, monkeypatch):
    large = write_tiny(tmp_path, intermediate_size=4000)
    room = forecheck.pull(tiny, None).memory_bytes + 10**6
    monkeypatch.setattr(devices, "available_memory", lambda device: room)
    assert_runs_natively((tiny, large), "GB is available")
    assert_runs_natively((tiny, None), "cache_gb is too large", cache_gb=0.05)
    assert not loads
    assert Engine(tiny, None, threads=1).info.device == "cuda:0"


def test_a_gpu_that_another_process_has_taken(tiny, loads, monkeypatch):
    def refuse(device):
        raise torch.AcceleratorError("CUDA error: device busy or unavailable\nFor debugging, consider more.")

    monkeypatch.setattr(devices, "available_memory", refuse)
    assert_runs_natively((tiny, None), "AcceleratorError: CUDA error: device busy or unavailable.")


def test_a_transformers_that_cannot_be_imported(tiny, loads, monkeypatch):
    monkeypatch.setitem(sys.modules, "forecheck.engine.loading.torch_platform", None)
    assert_runs_natively((tiny, None), "ModuleNotFoundError")


@pytest.mark.parametrize(
    ("owner", "step", "error", "reason"),
    [
        (transformers.PreTrainedModel, "to", torch.OutOfMemoryError, "does not fit in memory"),
        (transformers.LlamaForCausalLM, "forward", NotImplementedError, "transformers cannot run"),
        (torch_platform, "warm_up", RuntimeError, "RuntimeError: no kernel image"),
    ],
    ids=["moving", "checking", "warming"],
)
def test_a_failure_while_loading_gives_the_memory_back(tiny, sibling, loads, monkeypatch, owner, step, error, reason):
    real, held_at_release = getattr(owner, step), []

    @functools.wraps(real)
    def fail_for_the_target(*arguments, **options):
        """The draft is loaded first, and so is on the GPU by then."""
        if len(loads) > (step != "to"):
            raise error("no kernel image")
        return real(*arguments, **options)

    monkeypatch.setattr(owner, step, fail_for_the_target)
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: held_at_release.append([each() for each in loads]))
    gc.disable()  # so that only the engine can have collected the models
    try:
        assert_runs_natively((tiny, sibling), reason)
    finally:
        gc.enable()
    assert loads
    assert held_at_release == [[None] * len(loads)]
    with pytest.raises((ModelError, error)):
        Engine(tiny, None, device="cuda")


def test_a_failed_download_is_not_blamed_on_the_gpu(tiny, loads, monkeypatch):
    failures = [ModelError("The connection was lost.")]

    def weight_files(self, real=Source.weight_files):
        if failures:
            raise failures.pop()
        return real(self)

    monkeypatch.setattr(Source, "weight_files", weight_files)
    with pytest.raises(ModelError, match="connection was lost"):
        Engine(tiny, None)


def test_a_bad_argument_is_still_refused(tiny, loads):
    for argument in ({"weights": "q3"}, {"context": 513}):
        with pytest.raises(OptionError, match=next(iter(argument))):
            Engine(tiny, None, **argument)
