"""A CUDA device that is not there, under any build of torch.

Its tensors are ordinary CPU tensors whose memory is marked, and that answer `cuda:3` when they are asked. So they hold
real numbers, backward runs, and ranks can talk to each other. A function mode decides where each result lies, and a
dispatch mode tells `streams` what every operator reads and writes.
"""

import gc
import threading
import weakref
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from lowrank_core.codecs import levels
from lowrank_core.patches import Patches

from . import streams
from .streams import WRONG_DEVICE, Memory, report, thread

DEVICE, HOST, PINNED = torch.device("cuda", 3), torch.device("cpu"), "pinned"
READS = {"item", "tolist", "numpy", "nonzero", "equal", "unique", "masked_select", "linalg_cholesky", "linalg_svd"}
READS |= {"__bool__", "__float__", "__int__", "__index__"}
"""The functions for which the host waits until the stream is empty."""
LAUNCH_NOTHING = {"empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view"}
_memory = {}


class _Placing(threading.local):
    target = HOST
    """Where the function that is running puts its results."""


placing = _Placing()


def memory_of(tensor):
    with torch._C.DisableTorchFunction():
        return _memory.get(tensor.untyped_storage()._cdata)


def is_on_device(tensor):
    return bool((memory := memory_of(tensor)) and memory.on_device)


def _tensors(*values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _allocate(tensor):
    storage = tensor.untyped_storage()
    if placing.target != HOST and storage._cdata not in _memory:
        _memory[storage._cdata] = Memory(on_device=placing.target == DEVICE)
        weakref.finalize(storage, lambda key=storage._cdata: _memory.pop(key).free()).atexit = False


def _use(tensor, writes, stream):
    if (memory := memory_of(tensor)) and tensor.numel():
        length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        start = tensor.storage_offset() * tensor.element_size()
        memory.use(start, start + length * tensor.element_size(), writes, stream)


@contextmanager
def _placed(target):
    before, placing.target = placing.target, target
    try:
        yield
    finally:
        placing.target = before


def _require_current(what):
    if thread.device != DEVICE.index:
        report(WRONG_DEVICE, f"{what} on a thread whose current device is cuda:{thread.device}")


def _named(device):
    device = torch.device(device)
    if device.type == "cpu":
        return HOST
    if device.index is None:
        _require_current("a tensor is made")
    elif device != DEVICE:
        report(WRONG_DEVICE, f"a tensor is made on {device}")
    return DEVICE


class _Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        if operator.is_view:
            return result
        with streams.lock, torch._C.DisableTorchFunction():
            given, schema = _tensors(args, kwargs), operator._schema.arguments
            named = dict(zip((argument.name for argument in schema), args)) | kwargs
            written = _tensors(
                [named.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]
            )
            made = [tensor for tensor in _tensors(result) if not any(tensor is each for each in given)]
            is_kernel = placing.target == DEVICE or any(map(is_on_device, given))
            stream = thread.stream if is_kernel else None
            if stream:
                stream.launch()
            for tensor in made:
                _allocate(tensor)
            if operator.overloadpacket.__name__ not in LAUNCH_NOTHING:
                for tensor in given:
                    _use(tensor, any(tensor is each for each in written), stream)
                for tensor in made:
                    _use(tensor, True, stream)
        return result


class _Placement(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in ("to", "cpu"):
            return self._move(args[0], *([HOST] if name == "cpu" else args[1:]), **kwargs)
        given = _tensors(args, kwargs)
        on_device = any(map(is_on_device, given))
        if name in ("copy_", "_foreach_copy_"):
            function(*args, **kwargs)
            for target, source in zip(_tensors(args[0]), _tensors(args[1])):
                self._after_copy(target, source, kwargs.get("non_blocking", False))
            return args[0]
        if on_device and any(tensor.ndim and not is_on_device(tensor) for tensor in given):
            report(WRONG_DEVICE, f"{name} mixes tensors of the host and of the device")
        target = DEVICE if on_device else HOST
        if kwargs.get("device") is not None:
            target, kwargs["device"] = _named(kwargs["device"]), HOST
        if kwargs.pop("pin_memory", False):
            _require_current("memory is pinned")
            target = PINNED
        is_masked = name == "__getitem__" and any(tensor.dtype == torch.bool for tensor in given[1:])
        if (on_device and (name in READS or is_masked)) or (name in ("tensor", "as_tensor") and target == DEVICE):
            thread.stream.synchronize()
        with _placed(target):
            result = function(*args, **kwargs)
            if name in ("tensor", "as_tensor"):
                _allocate(result)
        return result

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        answers = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
        return answers[name] if name in answers and is_on_device(tensor) else getter(tensor)

    def _move(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        source = DEVICE if is_on_device(tensor) else HOST
        target = source if device is None else _named(device)
        with _placed(target):
            moved = tensor.to(dtype or tensor.dtype, copy=copy or target != source)
        self._after_copy(moved, tensor, non_blocking)
        return moved

    def _after_copy(self, target, source, non_blocking):
        """Only a copy to or from one run of pinned memory can go on by itself."""
        if is_on_device(target) != is_on_device(source) and target.numel():
            on_host = source if is_on_device(target) else target
            if not (non_blocking and memory_of(on_host) and on_host.is_contiguous()):
                thread.stream.synchronize()


@contextmanager
def _modes():
    with _Placement(), _Kernels():
        yield


def _set_device(device):
    thread.device = device if isinstance(device, int) else device.index


@contextmanager
def _on_stream(stream):
    _require_current("a stream is entered")
    before, thread.stream = thread.stream, stream
    try:
        yield
    finally:
        thread.stream = before


def _synchronize(device=None):
    everything = streams.Stream()
    for stream in list(streams.Stream.all):
        everything.wait_stream(stream)
    everything.synchronize()


def _as_nccl(collective, *args, **kwargs):
    """It reads and writes in the order of the current stream. The first tensor is the one that it writes."""
    _require_current("a collective is launched")
    tensors = _tensors(args)
    if not all(map(is_on_device, tensors)):
        report(WRONG_DEVICE, f"{collective.__name__} is given a tensor of the host")
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        with streams.lock:
            thread.stream.launch()
            for index, tensor in enumerate(tensors):
                _use(tensor, index == 0, thread.stream)
        return collective(*args, **kwargs)


def _as_gloo(post, tensors, peer, tag):
    """The host reads or writes the tensor, at some time from now on."""
    (tensor,) = tensors
    if is_on_device(tensor):
        report(WRONG_DEVICE, "Gloo is given a tensor of the device")
    with streams.lock:
        _use(tensor, post.__name__ == "recv", None)
    with _disable_current_modes():
        return post(tensors, peer, tag)


def _on_the_device_only(function, tensor, *args):
    if not is_on_device(tensor):
        report(WRONG_DEVICE, f"the codec's {function.__name__} is given a tensor of the host")
    return function(tensor, *args)


def _in_the_modes(run, self):
    with _modes():
        run(self)


def backward(loss):
    """Autograd's own tensors lie on the device. lowrank's hooks run with the modes on, like any other code."""
    with _placed(DEVICE):
        torch.autograd.graph._engine_run_backward((loss,), (torch.ones_like(loss),), False, False, (), True, True)


@contextmanager
def fake_cuda():
    """The process groups that are there become NCCL's. Gives the faults that are found, by their description."""
    streams.faults.clear()
    thread.__init__()
    with Patches() as patches:
        api = {"Stream": streams.Stream, "Event": streams.Event, "stream": _on_stream, "synchronize": _synchronize}
        api |= {"current_stream": lambda device=None: thread.stream, "set_device": _set_device}
        for name, value in api.items():
            patches.replace(torch.cuda, name, value)
        patches.replace(Tensor, "record_stream", lambda tensor, stream: memory_of(tensor).recorded.add(stream))
        patches.replace(dist, "get_backend_config", lambda group: "cuda:nccl")
        gathers = ["all_gather_single", "reduce_scatter_single", "all_gather_into_tensor", "reduce_scatter_tensor"]
        for name in filter(partial(hasattr, dist), [*gathers, "all_to_all_single", "broadcast"]):
            patches.around(dist, name)(_as_nccl)
        for name in ("send", "recv"):
            patches.around(dist.ProcessGroupGloo, name)(lambda post, self, *args: _as_gloo(post.__get__(self), *args))
        for name in ("encode", "decode"):
            patches.around(levels, name)(_on_the_device_only)
        patches.around(threading.Thread, "run")(_in_the_modes)
        with _modes():
            yield streams.faults
            gc.collect()  # An optimizer's own memory must be safe to reuse too.
            torch.empty(1, device=DEVICE)
