"""DeepSpeed's engine, with lowrank in the place of ZeRO's gradient reduction and optimizer."""

import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NoReturn

import torch.distributed as dist
from torch import Tensor, nn

from lowrank_core import LowRankError
from lowrank_core.comm.agreement import on_every_rank
from lowrank_core.comm.topology import from_node_size
from lowrank_core.deepspeed_config import NAME, lookup, merge_settings, names_lowrank, refuse_unsupported
from lowrank_core.deepspeed_params import MUON_TYPES, MuonParams, gets_muon
from lowrank_core.layout.shard import Layout
from lowrank_core.layout.unsharded import unsharded_layout
from lowrank_core.optimizer import adamw_groups

from . import _deepspeed, checkpoint
from .optimizer import LowRankAdam
from .stage3 import is_partitioned_in_nodes, partition_group, stage3_layout


def _not_replaceable(kind: str) -> LowRankError:
    return LowRankError(
        f"lowrank takes the place of AdamW or of DeepSpeed's Muon, and this script uses {kind}. Switch it to AdamW."
    )


_engines: "weakref.WeakKeyDictionary[LowRankEngine, None]" = weakref.WeakKeyDictionary()
"""In the order in which they were made, so that all ranks go through them alike."""


class LowRankEngine(_deepspeed.EngineSeams):
    coordinator: Any = None
    """ZeRO-3's gatherer of weights."""

    _inside_no_sync = False

    imposed: ClassVar[dict[str, Any] | None] = None
    """Set by `lowrank run`: settings with which to replace whatever Adam or Muon a script names."""

    @classmethod
    def wanted(cls, config: dict[str, Any], optimizer: Any) -> bool:
        return (
            (cls.imposed is not None and (optimizer is not None or bool(config.get("optimizer"))))
            or names_lowrank(config)
            or isinstance(optimizer, LowRankAdam)
            or getattr(optimizer, "func", optimizer) is LowRankAdam
        )

    @staticmethod
    def make_way_for(config: dict[str, Any], model: nn.Module) -> None:
        """A new engine of any kind ends lowrank's earlier ones on its model. Collective."""
        params = set(model.parameters())
        for engine in [engine for engine in _engines if not params.isdisjoint(engine.module.parameters())]:
            engine.before_step()
            engine.let_go()
        is_stage_3 = lookup(config, "zero_optimization.stage") == 3
        if is_stage_3 and any(map(is_partitioned_in_nodes, params)) and not names_lowrank(config):
            _deepspeed.partition_over(model, dist.group.WORLD, config)

    @staticmethod
    def check(config: dict[str, Any], optimizer: Any, mpu: Any, mesh: Any, plain_engine: bool) -> None:
        with on_every_rank():
            refuse_unsupported(config)
            if optimizer is not None and lookup(config, "optimizer.type"):
                raise LowRankError(
                    f"The optimizer is given twice: as {lookup(config, 'optimizer.type')!r} in the config, and as "
                    f"{type(optimizer).__name__} in code. Remove one; to use the config's, pass model_parameters "
                    "instead."
                )
            if mpu is not None or not plain_engine:
                raise LowRankError(
                    f"{NAME} is data-parallel only, so it cannot work with an mpu or a PipelineModule. Use ZeRO stage "
                    "3 for a model that is too large."
                )
            if _deepspeed.has_sequence_parallelism(mesh):
                raise LowRankError(
                    f"{NAME} is data-parallel only, so it cannot work with Ulysses' sequence parallelism. Remove "
                    "mesh_param, or give it a sequence-parallel size of 1."
                )

    def set_up_optimizer(self, given: Any, model_parameters: list[Any]) -> LowRankAdam:
        with on_every_rank():
            if self.has_moe_layers:
                raise LowRankError(
                    f"{NAME} cannot work with deepspeed.moe's expert parallelism. Use ordinary expert modules."
                )
            optimizer = self._make_optimizer(given, model_parameters)
            optimizer.settings = merge_settings(optimizer.settings, self.config_dict, self.gradient_clipping())
        optimizer.stands_in = self.imposed is not None
        optimizer.bind(self.module, partial(self._lay_out, optimizer))
        if self.zero_optimization_partition_weights():
            group = partition_group(optimizer.engine.layout.topology, optimizer.settings)
            self.coordinator = self.make_parameter_coordinator(group)
            optimizer.parameter_offload = self.coordinator
        optimizer.follow(self.make_loss_scaler(), self.zero_optimization_partition_gradients())
        self.weights_were_written()
        _engines[self] = None
        return optimizer

    def _lay_out(self, optimizer: LowRankAdam, trained: Collection[Tensor]) -> Layout:
        topology = from_node_size(optimizer.settings.node_size)
        if self.zero_optimization_partition_weights():
            layout = stage3_layout(self.module, trained, topology, self.config_dict, self.device, optimizer.settings)
            return replace(layout, reshard=self.before_step, weights_changed=lambda _: self.weights_were_written())
        name, passes = f"DeepSpeed ZeRO-{int(self.zero_optimization_stage())}", self.gradient_accumulation_steps()
        return unsharded_layout(self.module, trained, topology, name, self._is_syncing, passes)

    def _make_optimizer(self, given: Any, model_parameters: list[Any]) -> LowRankAdam:
        given = given(model_parameters) if callable(given) else given
        if isinstance(given, LowRankAdam):
            return given
        if given:
            return self._in_place_of(given)
        kind = str(lookup(self.config_dict, "optimizer.type"))
        params = (self.optimizer_params() or {}) | (self.imposed or {})
        if kind.lower() in MUON_TYPES:
            muon = MuonParams(params)
            return LowRankAdam(muon.groups(model_parameters, self._hidden_matrices()), **muon.settings)
        if kind.lower() not in ("adamw", "adam", NAME.lower()):
            raise _not_replaceable(kind)
        return LowRankAdam(model_parameters, **params)

    def _in_place_of(self, given: Any) -> LowRankAdam:
        """The groups stay the same objects, so an LR scheduler that was made for them still works."""
        kind, settings = type(given).__name__, self.imposed or {}
        if kind == "MuonWithAuxAdam":
            for group in given.param_groups:
                group.setdefault("adjust_lr_fn", "original")
            settings = MuonParams(settings).settings
        elif kind.lower() not in ("adamw", "fusedadam", "deepspeedcpuadam"):
            raise _not_replaceable(kind)
        return LowRankAdam(adamw_groups(given), **settings)

    def _hidden_matrices(self) -> set[Tensor]:
        named = self.module.named_parameters()
        return {param for name, param in named if gets_muon(name, len(_deepspeed.full_shape(param)))}

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        self.optimizer.engine.backward_ended()  # The last one may have raised an exception.
        scale = self.optimizer.cur_scale
        if scale == 1:
            return super().backward(loss, retain_graph, scale_wrt_gas)
        logged = self.losses or 0.0
        result = super().backward(loss.float() * scale, retain_graph, scale_wrt_gas) / scale
        if self.losses is not None:
            self.losses: Any = logged + result.detach()
        return result

    def allreduce_gradients(self, bucket_size: int = 0) -> None:
        """DeepSpeed calls this at the end of each backward pass."""
        self.optimizer.engine.backward_ended()
        if self.coordinator:
            _deepspeed.release_leftovers(self.coordinator)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        was_inside, self._inside_no_sync = self._inside_no_sync, True
        try:
            yield
        finally:
            self._inside_no_sync = was_inside

    def _is_syncing(self) -> bool:
        """Stages 0 and 1 may hold a whole gradient back, as stock's do. Later stages never have room for one."""
        holds_back = self._inside_no_sync or self.is_before_manual_boundary
        return self.zero_optimization_partition_gradients() or not holds_back

    def clip_fp32_gradients(self) -> None:
        """The optimizer clips."""

    def zero_grad(self) -> None:
        super().zero_grad()
        self.optimizer.zero_grad()

    def before_step(self) -> None:
        """Weights are about to be read or written in their partitions: gathered copies would go stale."""
        if self.coordinator:
            self.coordinator.partition_all_parameters()

    def weights_were_written(self) -> None:
        if self.coordinator:
            _deepspeed.gather_after_current_stream(self.coordinator)

    def after_step(self) -> None:
        if self.global_steps == getattr(self.lr_scheduler, "total_num_steps", None):
            self.optimizer.synchronize()
        if self.monitor.enabled and self.global_rank == 0:
            logs = self.optimizer.stats.logs()
            self.monitor.write_events([(f"Train/{name}", value, self.global_samples) for name, value in logs.items()])

    def empty_partition_cache(self) -> None:
        self.before_step()

    def save_16bit_model(self, *args: Any, **kwargs: Any) -> bool:
        """It may be the run's last, so with local steps the nodes are averaged first."""
        self.optimizer.synchronize()
        return super().save_16bit_model(*args, **kwargs)

    save_checkpoint = checkpoint.save
    load_checkpoint = checkpoint.load

    def offload_states(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise LowRankError(
            f"{NAME} cannot move its state between devices during a run. To keep the large part in host memory, set "
            'offload_optimizer to {"device": "cpu"} in the config.'
        )

    reload_states = offload_states

    def let_go(self) -> None:
        _engines.pop(self, None)
        if optimizer := self.__dict__.get("optimizer"):
            if self.is_collected:  # Other ranks collect theirs at other times.
                optimizer.let_go()
            optimizer.detach()
        if self.coordinator:
            self.coordinator.destroy()
            self.coordinator = None

    def destroy(self) -> None:
        self.let_go()
        super().destroy()
