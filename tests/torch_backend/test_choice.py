"""Which backend, device and weights an engine takes, and what it says of them."""

import logging
import subprocess
import sys

import pytest
import torch

from forecheck import Engine, ModelError, OptionError
from forecheck.backends.torch import devices
from forecheck.engine.loading import backend_choice
from support.gguf_files import write_gguf

INSTALL = r'python[\d.]* -m pip install "torch>=2.11" "transformers>=5.27,<6"'


def test_an_architecture_or_setting_that_is_not_native_goes_to_pytorch(zoo, tiny, caplog):
    caplog.set_level(logging.INFO, "forecheck")
    for models, reason in [
        ((zoo("alibi"), None), "'bloom'"),
        ((zoo("dynamic rope"), None), "'dynamic'"),
        ((tiny, zoo("latent keys")), "kv_lora_rank"),
    ]:
        info = Engine(*models, device="cpu", threads=1).info
        assert (info.backend, info.device, info.weights, info.kernel_path) == ("torch", "cpu", "f32", None)
        assert reason in info.backend_note
        assert reason in caplog.text
        with pytest.raises(ModelError, match=reason):
            Engine(*models, backend="native")


def test_the_load_line_says_why_and_no_kernel_is_fetched(zoo, hub):
    """transformers looks for kernels on the Hub once, when a process first imports GPT-Neo's module."""
    hub.failures.append(unused_reply := ("kernels-community", 404))
    flags = ["--draft", "none", "--device", "cpu", "--max-tokens", "2", "--seed", "0", "--json"]
    load_line, _ = hub.run("generate", "hi", "-m", str(zoo("window by slot")), *flags).stderr.splitlines()
    assert "PyTorch on cpu" in load_line
    assert "architecture 'gpt_neo'" in load_line
    assert hub.failures == [unused_reply]


def test_a_gpu_is_taken_unless_something_asks_for_the_cpu(tiny, gpu, monkeypatch):
    monkeypatch.setattr(backend_choice, "_may_have_gpu", lambda: True)
    info = Engine(tiny, None).info
    assert (info.backend, info.device, info.backend_note) == ("torch", "cuda:0", "There is a GPU.")
    for argument in ({"device": "cpu"}, {"backend": "native"}, {"weights": "q4_0"}):
        assert Engine(tiny, None, **argument).info.backend == "native"
    monkeypatch.setattr(devices, "present_devices", lambda: ["cpu"])
    info = Engine(tiny, None).info
    assert (info.backend, info.backend_note) == ("native", None)


def test_a_gguf_file_stays_native_and_as_stored(tiny, tmp_path, monkeypatch, caplog):
    file = write_gguf(tiny, tmp_path / "model.gguf", "f16")
    monkeypatch.setattr(backend_choice, "_why_use_gpu", lambda may_use_one: "There is a GPU.")
    assert Engine(tiny, file).info.backend == "native"
    info = Engine(file, file, weights="bf16").info
    assert (info.backend, info.weights, info.draft_weights) == ("native", "f16", "f16")
    assert "weights=bf16 does not apply" in caplog.text
    for models, argument in [((file, None), {"device": "cuda"}), ((tiny, file), {"backend": "torch"})]:
        with pytest.raises(OptionError, match="GGUF file, which runs on the native backend"):
            Engine(*models, **argument)


@pytest.mark.parametrize(
    ("build", "has_driver", "visible", "expected"),
    [
        ("2.13.0", True, "0", True),
        ("2.13.0+cpu", True, "0", False),
        ("2.13.0", False, "0", False),
        ("2.13.0", True, "", False),
    ],
)
def test_a_gpu_is_ruled_out_without_pytorch(tmp_path, monkeypatch, build, has_driver, visible, expected):
    monkeypatch.setattr(backend_choice.metadata, "version", lambda package: build)
    monkeypatch.setattr(backend_choice.platform, "system", lambda: "Linux")
    monkeypatch.setattr("forecheck.system.GPU_DRIVER_FILES", [tmp_path if has_driver else tmp_path / "absent"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert backend_choice._may_have_gpu() == expected


def test_a_native_run_does_not_import_pytorch(tiny):
    program = """
import sys, forecheck, forecheck.cli.main
forecheck.Engine(sys.argv[1], sys.argv[1], device="cpu").generate("hello", max_tokens=5)
sys.exit("torch" in sys.modules or "transformers" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program, tiny]).returncode == 0


def test_without_the_extra_the_error_gives_the_reason_and_the_command(zoo, tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "forecheck.engine.loading.torch_platform", None)
    with pytest.raises(ModelError, match=f"'bloom'.*{INSTALL}"):
        Engine(zoo("alibi"))
    for argument in ({"device": "mps"}, {"backend": "torch"}):
        with pytest.raises(OptionError, match=f"{next(iter(argument))}.*{INSTALL}"):
            Engine(tiny, **argument)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *(({"device": name}, "cpu, cuda, cuda:N or mps") for name in ("gpu", "cuda:", "cuda:-1", "meta", "", 0)),
        ({"device": "cuda:99"}, "finds no device 'cuda:99'. Use .*cpu"),
        ({"device": "cuda", "backend": "native"}, "CPU only"),
        ({"backend": "torch", "weights": "q8_0"}, "PyTorch backend, weights must be one of bf16, f16, f32"),
        ({"backend": "torch", "context": 513}, "context"),
    ],
    ids=str,
)
def test_a_bad_argument(tiny, arguments, cause):
    with pytest.raises(OptionError, match=cause):
        Engine(tiny, **arguments)


@pytest.mark.parametrize(
    ("device", "is_recent", "expected"),
    [
        ("cpu", True, ["bf16", "f32", "f32"]),
        ("cpu", False, ["f32", "f32", "f32"]),
        ("cuda", True, ["bf16", "f16", "f32"]),
        ("cuda", False, ["f16", "f16", "f32"]),
        ("mps", True, ["bf16", "f16", "f32"]),
    ],
)
def test_the_default_weights_suit_the_device(monkeypatch, device, is_recent, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": is_recent})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8 if is_recent else 7, 0))
    assert [devices.default_weights(torch.device(device), stored) for stored in devices.DTYPES.values()] == expected
