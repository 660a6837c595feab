"""The step's time on one device, beside fused AdamW's and beside forward and backward."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from lowrank_core.patches import Patches
from lowrank_core.planning.selection import Parameter
from lowrank_tools import units
from lowrank_tools.planner.shapes import describe_model
from lowrank_tools.training import models

from .one_rank import OneRank, stand_in_collectives, stand_in_topology

TOKENS, SEQUENCE_LENGTH = 16384, 2048
WARM_UP, CYCLE = 3, 6
CASES = [("1b", 1, 1), ("7b", 4, 8)]
"""Model, nodes and ranks a node."""
LAYOUTS = {
    "FSDP2": ("fsdp2", "eigen"),
    "ZeRO": ("zero", "eigen"),
    "FSDP2, `adam`": ("fsdp2", "adam"),
    "FSDP2, Muon": ("fsdp2", "muon"),
}


def table(smoke: bool, deadline: float) -> Iterator[dict[str, str]]:
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    for model, nodes, node_size in [("micro", 1, 1), ("micro", 4, 2)] if smoke else CASES:
        parameters = describe_model(model).parameters
        passes = _forward_and_backward(model, device, *((64, 32) if smoke else (TOKENS, SEQUENCE_LENGTH)))
        adamw = _fused_adamw(parameters, node_size, device)
        for label, (backend, rule) in LAYOUTS.items():
            start_up, step = _lowrank(parameters, backend, rule, nodes, node_size, device)
            yield {
                "Model": f"`{model}`, {'whole' if node_size == 1 else f'a rank of {nodes} × {node_size}'}, {label}",
                "Start-up": units.duration(start_up),
                "Step": units.duration(step),
                "Over fused AdamW's": f"{step / adamw:.1f}×",
                "Over forward and backward": f"{step / passes:.1%}",
            }


def _seconds(work: Callable[[], Any], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    began = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - began


def _forward_and_backward(name: str, device: torch.device, tokens: int, length: int) -> float:
    """In bf16, a sequence at a time, with no recomputation."""
    gc.collect()
    with device:
        model = models.build_llama(models.llama_config(models.PRESETS[name]), 0).bfloat16()
        sequences = torch.randint(models.PRESETS[name].vocabulary, (tokens // length, 1, length + 1))

    def passes() -> None:
        for sequence in sequences:
            models.next_token_loss(model, sequence).backward()

    passes()
    return fmean(_seconds(passes, device) for _ in range(2))


def _fused_adamw(parameters: Sequence[Parameter], node_size: int, device: torch.device) -> float:
    """On one rank's share, in fp32."""
    gc.collect()
    shares = [torch.zeros(parameter.numel // node_size, device=device) for parameter in parameters]
    for share in shares:
        share.grad = torch.randn_like(share)
    optimizer = torch.optim.AdamW(shares, fused=True)
    return fmean([_seconds(optimizer.step, device) for _ in range(WARM_UP + CYCLE)][WARM_UP:])


def _lowrank(
    parameters: Sequence[Parameter], backend: str, rule: str, nodes: int, node_size: int, device: torch.device
) -> tuple[float, float]:
    """The seconds of start-up, and of a step from its first gradient on. Nothing of it hides behind a backward pass."""
    gc.collect()
    with _loopback():
        began = time.perf_counter()
        rank = OneRank(parameters, backend, stand_in_topology(nodes, node_size), device, rule=rule, max_grad_norm=1.0)
        torch.get_device_module(device).synchronize()
        start_up, times = time.perf_counter() - began, []
        for _ in range(WARM_UP + CYCLE):
            gradients = {name: gradient.normal_() for name, gradient in rank.new_gradients().items()}
            times.append(_seconds(lambda: rank.step(gradients), device))  # noqa: B023
    if rank.engine.stats.skipped_steps:
        raise RuntimeError("Some steps were skipped, so their times mean nothing.")
    return start_up, fmean(times[WARM_UP:])


def _loopback() -> Patches:
    """Collectives that move as many bytes as real ones do, but within this device."""

    def gather(whole: Tensor, part: Tensor, group: Any) -> None:
        whole.view(group.size(), -1).copy_(part)

    def reduce(part: Tensor, whole: Tensor, operation: Any, group: Any) -> None:
        torch.mean(whole.view(group.size(), -1), 0, out=part)

    def all_to_all(incoming: Tensor, outgoing: Tensor, received: list[int], sent: list[int], group: Any) -> None:
        common = min(len(incoming), len(outgoing))
        incoming[:common] = outgoing[:common]
        incoming[common:] = 0

    return stand_in_collectives(gather, reduce, all_to_all)
