"""What differs between a CPU and an accelerator: the size of temporaries, precision, streams and copies."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Tactics:
    block_elements: int
    """The size of a dense temporary. A CPU's stays in its cache; an accelerator pays for each kernel's launch."""
    cheap_matmuls: bool
    """Whether there are tensor cores, on which a matmul costs less than a pass over memory."""


CPU = Tactics(block_elements=1 << 19, cheap_matmuls=False)
ACCELERATOR = Tactics(block_elements=1 << 27, cheap_matmuls=True)


def tactics_for(device: torch.device) -> Tactics:
    return CPU if device.type == "cpu" else ACCELERATOR


def multiplies_bf16(device: torch.device) -> bool:
    """Return whether the device has instructions for bf16 matmuls. Without them, those are slower than fp32 ones."""
    if device.type != "cpu":
        return True
    return any(is_there for name, is_there in torch.cpu.get_capabilities().items() if name.endswith("bf16"))


def has_streams(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def stream_api(device: torch.device) -> Any:
    """`torch.cuda` or its like. The CPU's has the same names, and they do nothing."""
    return torch.get_device_module(device) if has_streams(device) else torch.cpu


def make_current(device: torch.device) -> None:
    """Every thread begins on device 0, and would put its streams, its pinned memory and a whole context there."""
    stream_api(device).set_device(device)


def record_event(stream: Any, device: torch.device) -> Any:
    """Return an event that follows all work on the stream so far. A thread that waits for it sleeps."""
    if has_streams(device):
        return stream.record_event(stream_api(device).Event(blocking=True))
    return stream.record_event() or torch.cpu.Event()


def used_on_this_stream(tensor: Tensor) -> Tensor:
    """Keeps the allocator from handing out the tensor's memory again while the current stream may still read it."""
    if has_streams(tensor.device) and not tensor.is_sparse:
        tensor.record_stream(stream_api(tensor.device).current_stream(tensor.device))
    return tensor


def upload(values: float | Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Numbers as a tensor on the device. `torch.tensor(..., device=device)` would wait for all queued kernels."""
    on_host = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=has_streams(device))
    return on_host.to(device, non_blocking=True)


def host_buffer(shape: Sequence[int], device: torch.device, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Return host memory that `device` can read and write by itself. torch keeps pinned memory for reuse."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=has_streams(device))


def download(tensor: Tensor) -> Tensor:
    """Return the tensor in host memory. It waits for the current stream, so it is for threads in the background."""
    device = tensor.device
    if device.type == "cpu":
        return tensor
    on_host = host_buffer(tensor.shape, device, tensor.dtype).copy_(tensor, non_blocking=True)
    record_event(stream_api(device).current_stream(device), device).synchronize()
    return on_host


@contextmanager
def matmul_precision(tf32: bool) -> Iterator[None]:
    """Whatever the script has chosen for its own fp32 matmuls on CUDA."""
    matmul = torch.backends.cuda.matmul
    scripts_choice = matmul.fp32_precision
    matmul.fp32_precision = "tf32" if tf32 else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = scripts_choice


@contextmanager
def optimizer_arithmetic(device: torch.device, tf32: bool) -> Iterator[None]:
    """No autograd and no autocast."""
    with torch.no_grad(), ExitStack() as stack:
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            stack.enter_context(matmul_precision(tf32))
        yield
