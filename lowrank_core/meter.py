"""Measures a script's steps from outside: their time, tokens and loss. With the `metrics` setting, it writes them."""

import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import metrics
from .comm.collectives import world_rank, world_size
from .engine.engine import Engine
from .layout.shard import Layout
from .layout.tokens import TokenCount
from .log import logger
from .stats import Pace

TOTALS = ("seconds", "tokens", "waiting_seconds")


class Meter:
    def __init__(self, destination: str | None) -> None:
        self._file = metrics.claim(Path(destination)) if destination and world_rank() == 0 else None
        self._tokens = TokenCount()
        self._began, self._is_in_step = time.perf_counter(), False
        self._losses: list[Tensor] = []
        self._step: int | None = None
        """The step of the file's last row."""
        self._totals = dict.fromkeys(TOTALS, 0.0)

    def watch(self, model: nn.Module, layout: Layout) -> None:
        layout.patches.before_forward(model, self._before_forward, with_kwargs=True)
        if self._file:
            layout.patches.around(torch.autograd, "backward")(self._backward)

    def take_loss(self, loss_scale: float) -> float | None:
        """The sum of what this rank has called `backward` on. Ask just after the step has waited for the device."""
        losses, self._losses = self._losses, []
        return float(torch.stack(losses).sum()) / loss_scale if losses else None

    def step_ended(self, engine: Engine, loss: float | None, lr: float | Tensor) -> None:
        now, stats = time.perf_counter(), engine.stats
        tokens = self._tokens.take() * world_size() // engine.layout.tensor_parallel
        stats.last_step = pace = Pace(now - self._began, tokens, engine.link.waits.take())
        self._began, self._is_in_step = now, False
        step = stats.steps + stats.skipped_steps
        figures = world_rank(), step, pace.seconds, pace.waiting_seconds, stats.grad_norm
        logger.debug("Rank %d took step %d in %.3f s, and waited %.3f s for other nodes. The norm was %.4g.", *figures)
        if self._file is None:
            return
        if self._step != step - 1:
            self._start(engine, step - 1)
        self._step = step
        self._totals = {name: total + getattr(pace, name) for name, total in self._totals.items()}
        row = {"step": step, "loss": loss, "lr": float(lr), "tokens_per_second": pace.tokens_per_second}
        row |= self._totals | metrics.from_stats(stats, with_captured=step % metrics.CAPTURED_EVERY == 0)
        self._write(metrics.append_metrics, row)

    def add_validation_loss(self, loss: float) -> None:
        if self._step is not None:
            self._write(metrics.append_metrics, {"step": self._step, "valid_loss": loss})

    def _before_forward(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        self._tokens.add(args, kwargs)
        if not self._is_in_step:
            self._began, self._is_in_step = time.perf_counter(), True

    def _backward(
        self, stock: Callable[..., None], tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """Activation checkpointing calls it too, but with gradients."""
        if isinstance(tensors, Tensor) and tensors.numel() == 1 and grad_tensors is None:
            self._losses.append(tensors.detach().float().reshape(()))
        stock(tensors, grad_tensors, *args, **kwargs)

    def _start(self, engine: Engine, step: int) -> None:
        """The run begins, or was resumed. Its totals go on from those in the file."""
        facts = {"optimizer": "lowrank", "backend": engine.layout.name, "workers": world_size()}
        facts |= {"nodes": engine.layout.topology.nodes, "ranks": engine.plan.ranks}

        def start(file: Path) -> None:
            metrics.start_metrics(file, step, facts)
            last = (metrics.read_metrics(file).rows or [{}])[-1]
            self._totals = {name: last.get(name) or 0 for name in TOTALS}

        self._write(start)

    def _write(self, write: Callable[..., None], *arguments: Any) -> None:
        """A full disk must not stop one rank alone."""
        try:
            if self._file is not None:
                write(self._file, *arguments)
        except OSError as error:
            warnings.warn(f"{self._file} cannot be written ({error.strerror}). Training goes on.", stacklevel=1)
