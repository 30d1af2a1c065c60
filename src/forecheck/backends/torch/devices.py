"""PyTorch's devices: finding them, their defaults and free memory, and transfers that do not block."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from forecheck import machine
from forecheck.backends.cache_spec import PREFILL_ROWS
from forecheck.errors import CacheMemoryError, ModelError, OptionError

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_OUT_OF_MEMORY_MESSAGES = ("out of memory", "allocate memory", "Invalid buffer size", "STATUS_ALLOC_FAILED")


def present_devices() -> list[str]:
    """The names of the available devices, the fastest first."""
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
    """The format that the weights are stored in, unless the device lacks the instructions for it."""
    if device.type == "cpu":
        has_bf16 = any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "bf16"))
        return "bf16" if stored == torch.bfloat16 and has_bf16 else "f32"
    if stored == torch.bfloat16:
        is_old = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8
        return "f16" if is_old else "bf16"
    return "f16" if stored == torch.float16 else "f32"


def prefill_rows(device: torch.device, dtype: torch.dtype, uses_sdpa: bool) -> int:
    """The prefill chunk. It is large on a GPU, which runs hundreds of rows in the time that it takes to launch a pass.

    Only CUDA's fused 16-bit attention is sure not to materialise all the scores, so the others get smaller chunks.
    """
    if device.type == "cpu":
        return PREFILL_ROWS
    return 2048 if device.type == "cuda" and uses_sdpa and dtype.itemsize == 2 else 512


def matmul_epsilon(device: torch.device, dtype: torch.dtype) -> float:
    """The relative precision of a matrix product. The process may have allowed TF32 or bf16 in place of float32."""
    backends: Any = torch.backends
    allowed = (backends.cuda if device.type == "cuda" else backends.mkldnn).matmul.fp32_precision
    narrowed = {"tf32": torch.float16, "bf16": torch.bfloat16}.get(allowed, dtype)  # TF32 has the digits of f16.
    return torch.finfo(narrowed if dtype == torch.float32 else dtype).eps


def available_memory(device: torch.device) -> int:
    if device.type == "cuda":
        try:
            free = torch.cuda.mem_get_info(device)[0]
        except RuntimeError as cause:  # This is the first use of the GPU, which may be full or taken.
            reason = str(cause).partition("\n")[0]
            raise ModelError(f"PyTorch cannot use {device} ({reason}). Free it, or use the device cpu.") from None
        # PyTorch keeps what it has freed, and the driver counts that as used.
        return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if device.type == "mps":
        allowed = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        return min(allowed, machine.available_memory())
    return machine.available_memory()


def release_memory() -> None:
    """Gives the memory of models that are no longer referenced back to the host and to the GPU's driver."""
    machine.release_free_memory()  # This also collects garbage, as a model's modules refer to each other.
    with suppress(RuntimeError):  # After a fault, a GPU refuses every call.
        torch.accelerator.empty_cache()


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copies an array to the device. On CUDA it is pinned, since an ordinary copy waits for all the queued work."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA's allocator has an error type for this, so the others are recognised by their messages."""
    has_message = any(words in str(error) for words in _OUT_OF_MEMORY_MESSAGES)
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (isinstance(error, RuntimeError) and has_message)


@contextmanager
def inference_mode() -> Iterator[None]:
    """Inference mode, in which running out of memory raises `CacheMemoryError`."""
    try:
        with torch.inference_mode():
            yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise CacheMemoryError("The device ran out of memory. Use a shorter prompt or free some memory.") from None
