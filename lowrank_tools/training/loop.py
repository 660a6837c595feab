"""The training loop of `lowrank train`."""

import math
import signal
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from tqdm import tqdm

from lowrank_core import LowRankError, metrics
from lowrank_core.comm.agreement import all_ranks, on_every_rank
from lowrank_core.comm.collectives import world_rank, world_size
from lowrank_core.links.process_group import sent_per_byte
from lowrank_core.spans import ceil_div
from lowrank_tools import units
from lowrank_tools.data.corpus import Corpus

from .backends import DTYPES, Trainee
from .launch import rank_device, say
from .models import lr_factor, next_token_loss, training_loss
from .recipe import Recipe
from .saves import Saves

MEET_SECONDS = 2.0
"""Ranks meet to log, and to learn of a signal. That costs a round trip, so quick steps do not each have one."""
PATIENCE = 50
"""Steps in a row, each with inf or NaN, after which a run is stopped. A loss scale settles in fewer."""
HYPERPARAMETERS = ("betas", "eps", "weight_decay", "momentum")


@dataclass(frozen=True)
class Intervals:
    log: int
    evaluate: int
    save: int
    validation_windows: int


def _parts(first: int, count: int, passes: int) -> list[range]:
    """This rank's micro-batches of the positions from `first` on. Sizes differ by at most one."""
    total, mine = passes * world_size(), range(world_rank() * passes, (world_rank() + 1) * passes)
    return [range(first + count * part // total, first + count * (part + 1) // total) for part in mine]


def _mean_over_ranks(*values: float) -> list[float]:
    mine = torch.tensor(values, dtype=torch.float64, device="cpu")
    return all_ranks().all_gather(mine, "the mean of the loss").mean(0).tolist()


class Loop:
    def __init__(
        self, trainee: Trainee, corpus: Corpus, recipe: Recipe, intervals: Intervals, output: Path, config: Any
    ) -> None:
        self._trainee, self._corpus, self._recipe, self._intervals = trainee, corpus, recipe, intervals
        self._saves, self._metrics = Saves(output / "checkpoints", trainee), output / metrics.FILE_NAME
        self._rates = [group["lr"] for group in trainee.optimizer.param_groups]
        self._data = {"text": corpus.fingerprint, "seed": recipe.seed, "sequence length": recipe.sequence_length}
        self._config = config
        self._signalled = False
        self.step, self._position, self._seconds = 0, 0, 0.0
        self._waiting_seconds = 0.0
        self._sound_at = 0
        """The last step that was seen to have a finite loss and to be applied."""

    def run(self, facts: dict[str, Any], resume_from: Path | None) -> dict[str, Any] | None:
        """Returns the last row of metrics, or None if a signal stopped the run."""
        setup = self._recipe.setup
        element_size = 4 if setup.backend == "ddp" else DTYPES[setup.dtype].itemsize
        self._all_reduce_bytes = facts["parameters"] * element_size * sent_per_byte(max(2, facts["nodes"]))
        self._resume(resume_from)
        if setup.site:
            self._trainee.optimizer.synchronize()  # Joins the run.
            self._follow_the_run()
        with on_every_rank():
            if world_rank() == 0:
                metrics.start_metrics(self._metrics, self.step, facts)
        previous = {n: signal.signal(n, self._on_signal) for n in (signal.SIGTERM, signal.SIGINT)}
        try:
            hidden, pause = world_rank() > 0, 0.2 if sys.stderr.isatty() else 10
            with tqdm(
                total=self._recipe.steps, initial=self.step, disable=hidden, unit="step", mininterval=pause
            ) as bar:
                row = self._train(bar)
            self._saves.wait()
            return row
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, frame: object) -> None:
        self._signalled = True

    def _resume(self, chosen: Path | None) -> None:
        optimizer = self._trainee.optimizer
        wanted = [{key: group[key] for key in HYPERPARAMETERS if key in group} for group in optimizer.param_groups]
        if not (loaded := self._saves.load(chosen)):
            return
        folder, saved = loaded
        if not isinstance(saved, dict) or "data" not in saved:
            raise LowRankError(f"{folder} was not saved by lowrank train. Name a folder in a run's checkpoints/.")
        for name, value in self._data.items():
            if saved["data"][name] != value:
                raise LowRankError(f"{folder} was trained with another {name}. Use the same, or another --output.")
        self.step, self._position, self._seconds = saved["step"], saved["position"], saved["seconds"]
        self._waiting_seconds, self._sound_at = saved.get("waiting_seconds", 0.0), self.step
        for group, hyperparameters in zip(optimizer.param_groups, wanted):  # The command's, not the checkpoint's.
            group.update(hyperparameters)
        say(f"Resuming from {folder}")

    def _train(self, bar: tqdm) -> dict[str, Any] | None:
        steps, every, losses, stride = self._recipe.steps, self._intervals, [], 1
        row = self._end() if self.step >= steps else {}
        began = time.perf_counter()
        while self.step < steps:
            before = self.step
            losses.append(self._step())
            bar.update(self.step - before)
            logs, evaluates, saves = (
                self.step == steps or (n > 0 and self.step // n > before // n)
                for n in (every.log, every.evaluate, every.save)
            )
            if not (logs or evaluates or saves or len(losses) >= stride):
                continue
            mine = torch.stack([torch.stack(losses).mean(), losses[-1]]).tolist()
            skipped = getattr(self._trainee.optimizer, "step_was_skipped", False)
            figures = _mean_over_ranks(*mine, skipped, time.perf_counter() - began, self._signalled)
            loss, last_loss, skipped, seconds, signalled = figures
            self._seconds += seconds
            tokens = len(losses) * self._recipe.batch_size * self._recipe.sequence_length
            stride, losses = math.ceil(MEET_SECONDS * len(losses) / seconds), []
            row = self._row() | {"loss": loss, "tokens_per_second": tokens / seconds}
            row |= {"valid_loss": self._evaluate()} if evaluates else {}
            if world_rank() == 0:
                metrics.append_metrics(self._metrics, row)
            saved = row["bytes_sent"] and row["dense_bytes"] - row["bytes_sent"]
            saving = f", saved {units.size(saved)} ({row['dense_bytes'] / row['bytes_sent']:.0f}×)" if saved else ""
            bar.set_postfix_str(f"loss {loss:.3f}{saving}", refresh=False)
            is_finite = math.isfinite(last_loss + row.get("valid_loss", 0))
            if is_finite and not skipped:
                self._sound_at = self.step
            elif self.step - self._sound_at >= PATIENCE or (self.step == steps and not is_finite):
                self._stop_for_nan()
            if (saves or signalled) and is_finite:
                place = {"step": self.step, "position": self._position, "seconds": self._seconds, "data": self._data}
                self._saves.save(self.step, place | {"waiting_seconds": self._waiting_seconds})
            if signalled and self.step < steps:
                return None
            began = time.perf_counter()
        return row

    def _stop_for_nan(self) -> NoReturn:
        self._saves.wait()
        kept = self._saves.folders()
        way_back = f" To go further back than the newest checkpoint, add --resume-from {kept[-1]}" if kept[1:] else ""
        raise LowRankError(
            f"The run has turned NaN: its last sound step was {self._sound_at}, and it is at {self.step}. Lower --lr, "
            f"and run it again.{way_back}"
        )

    def _step(self) -> torch.Tensor:
        recipe, trainee, total = self._recipe, self._trainee, torch.zeros((), device=rank_device())
        if "scheduler" not in recipe.setup.config:
            for group, rate in zip(trainee.optimizer.param_groups, self._rates):
                group["lr"] = rate * lr_factor(self.step, recipe.steps)
        # Dropout then draws the same masks after a resume.
        torch.manual_seed(hash((recipe.seed, self.step, world_rank())) % 2**32)
        parts = _parts(self._position, recipe.batch_size, recipe.setup.accumulation)
        for part in parts:
            windows = self._corpus.train.take(part).to(total.device)
            weight = len(part) * world_size() / recipe.batch_size
            loss = partial(training_loss, windows=windows, config=self._config)
            total += trainee.backward(lambda model, loss=loss, w=weight: loss(model) * w, part is parts[-1])  # type: ignore[misc]
        trainee.step()
        if not recipe.setup.dense:
            self._waiting_seconds += trainee.optimizer.stats.last_step.waiting_seconds
        self.step, self._position = self.step + 1, self._position + recipe.batch_size
        if recipe.setup.site:
            self._follow_the_run()
        if self.step == recipe.steps and not recipe.setup.dense:
            trainee.optimizer.synchronize()
        return total

    def _follow_the_run(self) -> None:
        """A site that is slow or late leaves steps out, and their data, so that all follow one schedule to one end."""
        step = min(self._trainee.optimizer.stats.run_steps, self._recipe.steps)
        self._position += max(0, step - self.step) * self._recipe.batch_size
        self.step = max(self.step, step)

    def _end(self) -> dict[str, Any]:
        """For a run that was resumed with no step left."""
        if not self._recipe.setup.dense:
            self._trainee.optimizer.synchronize()
        return self._row() | {"valid_loss": self._evaluate()}

    def _evaluate(self) -> float:
        with nullcontext() if self._recipe.setup.dense else self._trainee.optimizer.shared_weights():
            return self._validation_loss()

    @torch.no_grad()
    def _validation_loss(self) -> float:
        recipe, valid, total = self._recipe, self._corpus.valid, 0.0
        count = min(valid.count, self._intervals.validation_windows)
        self._trainee.model.eval()
        for part in _parts(0, count, ceil_div(count * recipe.setup.accumulation, recipe.batch_size)):
            # A sharded model needs every rank in every forward pass, even one with nothing to score.
            windows = valid.take(part or [0]).to(rank_device())
            total += float(next_token_loss(self._trainee, windows)) * len(part)
        self._trainee.model.train()
        return _mean_over_ranks(total * world_size() / count)[0]

    def _row(self) -> dict[str, Any]:
        optimizer = self._trainee.optimizer
        row = {"step": self.step, "seconds": round(self._seconds, 3), "lr": optimizer.param_groups[0]["lr"]}
        row["tokens"] = self._position * self._recipe.sequence_length
        if self._recipe.setup.dense:
            return row | dict.fromkeys(["bytes_sent", "dense_bytes"], round(self.step * self._all_reduce_bytes))
        with_captured = self.step % metrics.CAPTURED_EVERY == 0 or self.step == self._recipe.steps
        row |= {"waiting_seconds": self._waiting_seconds}
        return row | optimizer.meter.row(optimizer.stats, with_captured, reader="lowrank train")
