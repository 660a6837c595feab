"""Brings tensors that live in host memory to the device and back, while the device works on others."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from lowrank_core.devices import has_streams, stream_api, used_on_this_stream

BUFFERS = 4
"""Two may be in use, a weight and its remainder, while two travel."""


@dataclass
class _Buffer:
    memory: Tensor
    free: Any = None
    """An event, after which nothing reads or writes it."""


class Offload:
    """Uploads and downloads each have a stream, and the host waits for neither."""

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self._device, self._enabled, self._streams = device, enabled, stream_api(device)
        self._upload, self._download = self._streams.Stream(device), self._streams.Stream(device)
        self._buffers = cycle([_Buffer(torch.empty(0, dtype=torch.uint8, device=device)) for _ in range(BUFFERS)])
        self._last_copy: Any = None

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Large state: in pinned host memory if offload is on."""
        if self._enabled:
            return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=has_streams(self._device))
        return torch.zeros(shape, dtype=dtype, device=self._device)

    def is_elsewhere(self, tensor: Tensor) -> bool:
        return tensor.device.type != self._device.type

    @contextmanager
    def on_device(self, tensor: Tensor, write_back: bool = True) -> Iterator[Tensor]:
        """The tensor itself if it is there, or else a copy. Call `end_pass` before asking for what was changed."""
        if not self.is_elsewhere(tensor):
            yield tensor
            return
        current, buffer = self._streams.current_stream(self._device), next(self._buffers)
        if buffer.free is not None:
            self._upload.wait_event(buffer.free)
        if buffer.memory.nbytes < tensor.nbytes:
            buffer.memory = self._allocate(tensor.nbytes)
        copy = buffer.memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        with self._streams.stream(self._upload):
            copy.copy_(tensor, non_blocking=True)
        current.wait_stream(self._upload)
        yield copy
        self._download.wait_stream(current)
        if write_back:
            with self._streams.stream(self._download):
                tensor.copy_(copy, non_blocking=True)
        buffer.free = self._last_copy = self._download.record_event()

    def end_pass(self) -> None:
        """Later uploads see what has been written back."""
        if self._last_copy is not None:
            self._upload.wait_event(self._last_copy)

    def wait(self) -> None:
        """Before the host itself reads or writes offloaded tensors."""
        if self._last_copy is not None:
            self._last_copy.synchronize()
            self._last_copy = None

    def _allocate(self, size: int) -> Tensor:
        """The allocator knows only of the current stream, both for the memory's last user and for its next."""
        memory = torch.empty(size, dtype=torch.uint8, device=self._device)
        self._upload.wait_stream(self._streams.current_stream(self._device))
        for stream in (self._upload, self._download):
            with self._streams.stream(stream):
                used_on_this_stream(memory)
        return memory
