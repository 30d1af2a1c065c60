"""The devices: which there are, what suits them, and how to reach them without waiting."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from forecheck import machine
from forecheck.errors import ModelError, OptionError

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}


def present_devices() -> list[str]:
    """Best first."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    return gpus + ["mps"] * torch.backends.mps.is_available() + ["cpu"]


def find_device(name: str | None) -> torch.device:
    present = present_devices()
    full_name = {None: present[0], "cuda": "cuda:0"}.get(name, name)
    if full_name not in present:
        raise OptionError(
            f"PyTorch {torch.__version__} finds no device {name!r}. Use {' or '.join(present)}, "
            "or check the driver and that this build of PyTorch is for your GPU."
        )
    return torch.device(full_name)


def default_weights(device: torch.device, stored: object) -> str:
    """As stored, unless the device lacks the instructions for that."""
    if device.type == "cpu":
        has_bf16 = any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "bf16"))
        return "bf16" if stored == torch.bfloat16 and has_bf16 else "f32"
    if stored == torch.bfloat16:
        is_old = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8
        return "f16" if is_old else "bf16"
    return "f16" if stored == torch.float16 else "f32"


def available_memory(device: torch.device) -> int:
    if device.type == "cuda":
        # PyTorch keeps what it has freed, and the driver counts that as used.
        kept = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + kept
    if device.type == "mps":
        allowed = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        return min(allowed, machine.available_memory())
    return machine.available_memory()


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """On CUDA an ordinary copy would first wait for all the work in the queue."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA's allocator has an error of its own."""
    is_worded_so = any(words in str(error) for words in ("out of memory", "allocate memory", "Invalid buffer size"))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (isinstance(error, RuntimeError) and is_worded_so)


@contextmanager
def computing() -> Iterator[None]:
    """Without gradients, and with a plain error if memory runs out."""
    try:
        with torch.inference_mode():
            yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise ModelError("The device ran out of memory. Use a shorter prompt or free some memory.") from None
