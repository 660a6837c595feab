"""DeepSpeed's engine, with lowrank in the place of ZeRO's gradient reduction and optimizer."""

import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lowrank_core import LowRankError, site_trainers
from lowrank_core._torch import hooks_of
from lowrank_core.comm.agreement import on_every_rank
from lowrank_core.deepspeed_config import NAME, lookup, merge_settings, names_lowrank, refuse_unsupported
from lowrank_core.deepspeed_params import MUON_TYPES, MuonParams, gets_muon, without_adam_keys
from lowrank_core.layout.shard import Layout
from lowrank_core.layout.unsharded import unsharded_layout
from lowrank_core.patches import Patches

from . import _deepspeed, checkpoint, weights_api
from .optimizer import LowRankAdam
from .parallel import spread_experts, topology_around, weigh_gradients
from .stage3 import is_partitioned_in_nodes, partition_group, stage3_layout


def _not_replaceable(kind: str) -> LowRankError:
    return LowRankError(
        f"lowrank takes the place of AdamW or of DeepSpeed's Muon, and this script uses {kind}. Switch it to AdamW."
    )


def _before_forward(optimizer: LowRankAdam, module: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        optimizer.before_forward()


def _add_up_in_fp32(param: Tensor, patches: Patches) -> None:
    def set_dtype(dtype: torch.dtype) -> None:
        gradient, param.grad = param.grad, None
        param.grad_dtype = dtype
        param.grad = None if gradient is None else gradient.to(dtype)

    set_dtype(torch.float32)
    patches.callback(set_dtype, param.dtype)


_engines: "weakref.WeakKeyDictionary[LowRankEngine, None]" = weakref.WeakKeyDictionary()
"""In the order in which they were made, so that all ranks go through them alike."""


class LowRankEngine(_deepspeed.EngineSeams):
    coordinator: Any = None
    """ZeRO-3's gatherer of weights."""

    _inside_no_sync = False
    _left_out = 0
    """At a site, the steps of the run that were left out, and that this engine has made up for."""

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
    def check(config: dict[str, Any], optimizer: Any, has_whole_layers: bool) -> None:
        with on_every_rank():
            refuse_unsupported(config)
            if optimizer is not None and lookup(config, "optimizer.type"):
                raise LowRankError(
                    f"The optimizer is given twice: as {lookup(config, 'optimizer.type')!r} in the config, and as "
                    f"{type(optimizer).__name__} in code. Remove one; to use the config's, pass model_parameters "
                    "instead."
                )
            if not has_whole_layers:
                raise LowRankError(
                    f"{NAME} cannot work with a PipelineModule, or with an mpu other than Ulysses'. Use ZeRO stage 3 "
                    "for a model that is too large."
                )

    def set_up_optimizer(self, given: Any, model_parameters: list[Any]) -> LowRankAdam:
        with on_every_rank():
            if self.has_moe_layers and self.zero_optimization_partition_weights():
                raise LowRankError('deepspeed.moe cannot work with ZeRO stage 3, with any optimizer. Use "stage": 2.')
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
        settings, parts = optimizer.settings, self.sequence_parallel_size
        topology = topology_around(self.module, self.seq_parallel_group if parts > 1 else None, settings.node_size)
        experts = spread_experts(self.module, topology)
        if self.zero_optimization_partition_weights():
            layout = stage3_layout(self.module, trained, topology, self.config_dict, self.device, settings)
            layout = replace(layout, reshard=self.before_step, weights_changed=lambda _: self.weights_were_written())
        else:
            options: dict[str, Any] = {"name": f"DeepSpeed ZeRO-{int(self.zero_optimization_stage())}"}
            options |= {"passes": self.gradient_accumulation_steps()}
            if experts:
                options |= {"experts": experts, "name": f"{options['name']} with expert parallelism"}
            takes_gradients = self.zero_optimization_partition_gradients()
            layout = unsharded_layout(self.module, trained, topology, takes_gradients=takes_gradients, **options)
        weigh_gradients(self.module, experts, parts, layout.patches)
        if layout.gradients.are_visible:
            layout.gradients.skips_unused, layout.gradients.is_syncing = False, lambda name: self._is_syncing()
            layout.patches.before_forward(self.module, partial(_before_forward, optimizer))
            for param in self.module.parameters() if self.gradient_accumulation_steps() > 1 else ():
                if param.element_size() < 4:  # A sum in 16 bits stops growing after a few hundred terms.
                    _add_up_in_fp32(param, layout.patches)
        weights_api.answer_safe_functions(optimizer, layout)
        return layout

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
        is_deepspeeds_adam = kind.lower() != NAME.lower() and not params.get("torch_adam")
        return LowRankAdam(model_parameters, **({"weight_decay": 0.0} if is_deepspeeds_adam else {}) | params)

    def _in_place_of(self, given: Any) -> LowRankAdam:
        """Both have the same groups, state and hooks, so the script can go on using the one that it made."""
        kind, settings = type(given).__name__, self.imposed or {}
        if kind == "MuonWithAuxAdam":
            for group in given.param_groups:
                group.setdefault("adjust_lr_fn", "original")
            settings = MuonParams(settings).settings
        elif kind.lower() not in ("adamw", "fusedadam", "deepspeedcpuadam"):
            raise _not_replaceable(kind)
        without_adam_keys({"adam_w_mode": bool(getattr(given, "adam_w_mode", True))})
        optimizer = LowRankAdam(given.param_groups, **settings)
        optimizer.defaults |= given.defaults
        vars(optimizer).update(hooks_of(given))
        given.state, given.param_groups = optimizer.state, optimizer.param_groups
        return optimizer

    def _hidden_matrices(self) -> set[Tensor]:
        named = self.module.named_parameters()
        return {param for name, param in named if gets_muon(name, len(_deepspeed.full_shape(param)))}

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        self.optimizer.engine.backward_ended()  # The last one may have raised an exception.
        self._follow_the_run()
        scale = self.optimizer.cur_scale
        if scale == 1:
            return super().backward(loss, retain_graph, scale_wrt_gas)
        logged = self.losses or 0.0
        result = super().backward(loss.float() * scale, retain_graph, scale_wrt_gas) / scale
        if self.losses is not None:
            self.losses: Any = logged + result.detach()
        return result

    def scale(self, loss: Tensor) -> Tensor:
        return super().scale(loss.float() * self.optimizer.cur_scale)

    def check_scaling(self, was_scaled: bool) -> None:
        """For a backward pass that the script has started by itself."""
        if self.optimizer.loss_scaler and not was_scaled:
            raise LowRankError(
                "In fp16 the loss must be scaled. Call engine.backward(loss), or engine.scale(loss).backward()."
            )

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
        return not self._inside_no_sync and not self.is_before_manual_boundary

    def clip_fp32_gradients(self) -> None:
        """The optimizer clips."""

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()
        super().zero_grad()

    def before_step(self) -> None:
        """Weights are about to be read or written in their partitions: gathered copies would go stale."""
        if self.coordinator:
            self.coordinator.partition_all_parameters()

    def weights_were_written(self) -> None:
        if self.coordinator:
            _deepspeed.gather_after_current_stream(self.coordinator)

    def after_step(self) -> None:
        self._follow_the_run()
        if self.global_steps == getattr(self.lr_scheduler, "total_num_steps", None):
            self.optimizer.synchronize()
        if self.monitor.enabled and self.global_rank == 0:
            logs = self.optimizer.meter.logs(self.optimizer.stats, "DeepSpeed")
            self.monitor.write_events([(f"Train/{name}", value, self.global_samples) for name, value in logs.items()])

    def _follow_the_run(self) -> None:
        """At a site that is slow or late, the engine's count of steps and its scheduler jump with the run's."""
        if site := self.optimizer.site:
            if not site.batches.own_steps:
                site.last_step = site.last_step or getattr(self.lr_scheduler, "total_num_steps", None)
            left_out, self._left_out = site.left_out - self._left_out, site.left_out
            self.global_steps: int = self.global_steps + left_out
            site_trainers.step_scheduler(self.lr_scheduler, left_out)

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
                optimizer.release_model()
            optimizer.detach()
        if self.coordinator:
            self.coordinator.destroy()
            self.coordinator = None

    def destroy(self) -> None:
        self.let_go()
        super().destroy()
