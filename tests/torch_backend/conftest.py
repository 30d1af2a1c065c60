import contextlib
import functools
import warnings

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from forecheck import Engine
from forecheck.backends.torch import cuda_graphs, devices
from forecheck.backends.torch.model_spec import without_hub_kernels
from forecheck.engine.scheduling.scheduler import Scheduler
from support.models import write_tiny

_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
_GROUPED = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "pad_token_id": None}
_WINDOWED = _GROUPED | {"head_dim": 16, "sliding_window": 8, "tie_word_embeddings": False}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_CHUNKED = _GROUPED | _EXPERTS | {"intermediate_size_mlp": 32, "attention_chunk_size": 8, "no_rope_layer_interval": 2}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_DECODER = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "decoder_ffn_dim": 32}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 100.0}

# The architecture and settings of each tiny model, by the feature that it tests.
ZOO = {
    "llama": ("llama", {}),
    "learned positions": ("gpt2", {}),
    "offset positions": ("opt", _SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 64}),
    "partial rope": ("gpt_neox", _SIZES | {"intermediate_size": 48}),
    "one key head": ("falcon", _SIZES),
    "window": ("mistral", {}),
    "ignored window": ("llama", {"sliding_window": 8}),
    "mixed windows": ("gemma3_text", {}),
    "soft caps": ("gemma2", _WINDOWED),
    "sinks": ("gpt_oss", _WINDOWED | _EXPERTS | {"rope_parameters": {"rope_type": "default"}}),
    "experts": ("mixtral", _GROUPED | _EXPERTS),
    "latent keys": (
        "deepseek_v3",
        _GROUPED | {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 12},
    ),
    "shared keys": (
        "gemma4_text",
        _WINDOWED
        | {
            "num_hidden_layers": 4,
            "num_kv_shared_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        }
        | {"vocab_size_per_layer_input": 268, "hidden_size_per_layer_input": 8},
    ),
    "with vision": ("gemma3", {"text_config": _WINDOWED | {"vocab_size": 268}, "vision_config": _VISION}),
    "dynamic rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
    "longrope": ("phi3", _GROUPED | {"original_max_position_embeddings": 80, "rope_parameters": _LONGROPE}),
    "alibi": ("bloom", {"hidden_size": 64, "n_layer": 2, "n_head": 4, "tie_word_embeddings": False}),
    "alibi by slot": ("mpt", {"d_model": 64, "n_layers": 2, "n_heads": 4, "max_seq_len": 1024}),
    "window by slot": (
        "gpt_neo",
        {"hidden_size": 64, "num_layers": 2, "num_heads": 4, "attention_types": [[["global", "local"], 1]]},
    ),
    "table by slot": ("pegasus", _DECODER | {"max_position_embeddings": 128, "eos_token_id": 2}),
    "scale by slot": ("llama4_text", _CHUNKED),
    "chunks": ("llama4_text", _CHUNKED | {"attn_temperature_tuning": False}),
}


def pytest_generate_tests(metafunc):
    if "kind" in metafunc.fixturenames:
        metafunc.parametrize("kind", ZOO)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """The folder of a tiny model of this kind."""

    @functools.cache
    def write(kind, **changes):
        architecture, settings = ZOO[kind]
        with without_hub_kernels():
            return write_tiny(tmp_path_factory.mktemp("zoo"), architecture, **settings | changes)

    return write


@pytest.fixture(scope="session")
def shared_torch_engine(tiny, sibling):
    return Engine(tiny, sibling, backend="torch", device="cpu", threads=1)


@pytest.fixture
def torch_engine(shared_torch_engine):
    shared_torch_engine.clear_cache()
    return shared_torch_engine


def leaves_of(values):
    """Flattens nested lists and tuples. This runs for every call of PyTorch, and `tree_leaves` is far slower."""
    return [leaf for value in values for leaf in (leaves_of(value) if isinstance(value, list | tuple) else [value])]


class PretendGpu(TorchFunctionMode):
    """Computes on the CPU, but marks the tensors that would be on a GPU.

    It fails on a mix of devices and on the types that MPS lacks, and lists the calls that would wait for the GPU.
    """

    DEVICE = torch.device("cuda:0")
    READS = ("cpu", "tolist", "item", "__bool__", "__int__", "__float__", "__index__")
    SHAPED_BY_VALUES = ("nonzero", "unique", "masked_select", "bincount", "repeat_interleave", "equal", "multinomial")

    def __init__(self):
        super().__init__()
        self.waits = []  # the name of each such call, and how many numbers it fetched
        self.sync_debug_mode = 0

    def wait(self, name, size=0):
        self.waits.append((name, size))
        if self.sync_debug_mode:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        leaves = leaves_of([*args, *kwargs.values()])
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        has_gpu_input = any(map(self.is_on_gpu, tensors))
        if name == "pin_memory":
            return args[0]
        if name == "__get__" and has_gpu_input and function.__self__.__name__ == "device":
            return self.DEVICE
        if has_gpu_input:
            assert name not in ("numpy", "__array__"), "NumPy cannot read a GPU's memory"
            assert all(self.is_on_gpu(tensor) or not tensor.ndim for tensor in tensors), f"{name} mixes devices"
            is_masked = name in ("__getitem__", "__setitem__") and any(t.dtype == torch.bool for t in tensors[1:])
            if name in self.READS + self.SHAPED_BY_VALUES or is_masked:
                self.wait(name, tensors[0].numel())
        targets_gpu = any(map(self.is_gpu_device, leaves))
        if (
            targets_gpu
            and not has_gpu_input
            and name in ("to", "tensor", "as_tensor")
            and not kwargs.get("non_blocking")
        ):
            self.wait("blocking upload")

        if targets_gpu:
            args, kwargs = tree_map(lambda leaf: "cpu" if self.is_gpu_device(leaf) else leaf, (args, kwargs))
        try:
            result = function(*args, **kwargs)
        except IndexError:
            if has_gpu_input and name == "embedding":
                pytest.fail("On CUDA, an index out of range is fatal to the process")
            raise
        if name == "cpu" or (name == "to" and targets_gpu and not has_gpu_input):
            result = result.clone()
        if name != "cpu" and (has_gpu_input or targets_gpu):
            for leaf in leaves_of([result]):
                if isinstance(leaf, torch.Tensor):
                    assert leaf.dtype not in (torch.float64, torch.uint64), f"{name} gives {leaf.dtype}"
                    leaf.is_pretending = True
        return result

    def is_gpu_device(self, argument):
        return isinstance(argument, torch.device) and argument == self.DEVICE

    @staticmethod
    def is_on_gpu(tensor):
        return vars(tensor).get("is_pretending", False)


class PretendGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the captured operations on the same memory, without the code that made them."""

    def capture_begin(self, pool, capture_error_mode):
        self.calls = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.calls.append((functools.partial(function, *args, **kwargs or {}), leaves_of([result])))
        return result

    def replay(self):
        with torch._C.DisableTorchFunction():
            for call, targets in self.calls:
                for target, result in zip(targets, leaves_of([call()]), strict=True):
                    if isinstance(target, torch.Tensor) and target.data_ptr() != result.data_ptr():
                        target.copy_(result)


@pytest.fixture
def gpu(monkeypatch):
    pretend_gpu = PretendGpu()

    def move(model, where):
        if not pretend_gpu.is_gpu_device(where):
            return torch.nn.Module.to(model, where)
        for tensor in [*model.parameters(), *model.buffers()]:
            tensor.is_pretending = True
        return model

    monkeypatch.setattr("transformers.PreTrainedModel.to", move)
    monkeypatch.setattr(devices, "present_devices", lambda: ["cuda:0", "cpu"])
    monkeypatch.setattr(devices, "available_memory", lambda device: 10**10)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: pretend_gpu.wait("synchronize"))
    monkeypatch.setattr(cuda_graphs, "_side_stream", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", PretendGraph)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: pretend_gpu.sync_debug_mode)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", functools.partial(setattr, pretend_gpu, "sync_debug_mode"))

    def step(self, real=Scheduler._step):
        with pretend_gpu:  # A mode applies to one thread only, and passes run in the worker's.
            real(self)

    monkeypatch.setattr(Scheduler, "_step", step)
    with pretend_gpu:
        yield pretend_gpu
