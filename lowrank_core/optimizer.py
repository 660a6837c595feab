"""The `torch.optim.Optimizer` that users see. A back end binds it to a layout."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from typing import Any

import torch

from .comm.agreement import on_every_rank, require_agreement
from .comm.collectives import world_rank
from .engine.engine import Engine
from .errors import LowRankError
from .layout.shard import Layout
from .method import muon
from .planning.budget import make_plan
from .planning.parcels import natural_order
from .settings import Settings, check_muon_options, read_settings
from .stats import Stats
from .storage import pieces

GROUP_SETTINGS = ("lr", "betas", "eps", "weight_decay")


def group_defaults(settings: Settings) -> dict[str, Any]:
    """The keys that every parameter group has."""
    defaults = {key: getattr(settings, key) for key in GROUP_SETTINGS}
    return defaults | {"momentum": settings.momentum} | muon.OPTIONS if settings.rule == "muon" else defaults


def adamw_groups(adamw: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """The parameter groups of an AdamW that lowrank is to replace."""
    for group in adamw.param_groups:
        for key, only in (("amsgrad", False), ("maximize", False), ("bias_correction", True)):
            if group.get(key, only) != only:
                raise LowRankError(f"lowrank cannot take the place of an AdamW with {key}={group[key]}. Leave it out.")
    return adamw.param_groups


class LowRankOptimizer(torch.optim.Optimizer):
    def __init__(self, params: Iterable[Any], **settings: Any) -> None:
        self.settings = read_settings(settings)
        self._engine: Engine | None = None
        self._max_norm: float | None = None
        self._loss_scale: float | None = None
        self.step_was_skipped = False
        super().__init__(params, group_defaults(self.settings))
        # torch.distributed.checkpoint takes a step with any optimizer whose `state` is empty.
        self.state["lowrank"] = {}  # type: ignore[index]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._engine is not None:
            raise LowRankError("Parameters cannot be added once training is set up. Pass all groups at the start.")
        if misplaced := sorted((param_group.keys() & asdict(self.settings).keys()) - {*GROUP_SETTINGS, "momentum"}):
            raise LowRankError(
                f"A parameter group sets {misplaced[0]!r}, but only {', '.join(GROUP_SETTINGS)} can differ between "
                "groups. Pass it to the optimizer; the 'dense' patterns choose what is not compressed."
            )
        read_settings({k: v for k, v in param_group.items() if k in GROUP_SETTINGS and not torch.is_tensor(v)})
        if self.settings.rule == "muon":
            check_muon_options(param_group)
        super().add_param_group(param_group)

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise LowRankError(
                "This optimizer is not attached to a model. Pass it to deepspeed.initialize, or, without DeepSpeed, "
                "make it with fsdp_lowrank.wrap(model)."
            )
        return self._engine

    @property
    def trained(self) -> dict[torch.Tensor, int]:
        """Each trainable parameter, with the index of its group."""
        return {p: index for index, group in enumerate(self.param_groups) for p in group["params"] if p.requires_grad}

    @property
    def stats(self) -> Stats:
        return self.engine.stats

    def bind(self, layout: Layout) -> None:
        """For back ends. Collective."""
        with on_every_rank():
            if self._engine is not None:
                raise LowRankError("This optimizer is already attached to a model. Make a new one for each model.")
            groups = self.trained
            if not groups:
                raise LowRankError("The optimizer has no trainable parameter. Set requires_grad on some before this.")
            if groups.keys() - {shard.param for shard in layout.shards}:
                raise LowRankError(
                    "The optimizer holds a tensor that is not a parameter of the model. Register it in the model, and "
                    "collect parameters after the model has been sharded."
                )
            shards = [shard for shard in layout.shards if shard.param in groups]
            for shard in shards:
                shard.info = replace(shard.info, use_muon=self.param_groups[groups[shard.param]].get("use_muon"))
            infos = sorted((shard.info for shard in shards), key=natural_order)
            plan = make_plan(infos, self.settings, layout.gradient_dtype.itemsize)
        group_of = {shard.name: groups[shard.param] for shard in shards}
        keys = [*self.defaults, "use_muon"]
        require_agreement({f"the shape of {info.name}": info.shape for info in infos})
        require_agreement(
            {f"the group of {name}": index for name, index in group_of.items()}
            | {f"{key!r} of group {i}": str(g.get(key)) for i, g in enumerate(self.param_groups) for key in keys}
        )
        with torch.no_grad():
            engine = Engine(layout, plan, self.settings, group_of)
            engine.connect()
        if not engine.matrices and world_rank() == 0:
            warnings.warn(
                "No trainable matrix is large enough to compress, so all gradients are sent dense, in 16 bits. "
                "The 'compress' setting names matrices to compress all the same.",
                stacklevel=1,
            )
        self._engine = engine

    def require_same_settings(self) -> None:
        """For back ends, before they make process groups. Collective."""
        require_agreement({f"the setting {k!r}": v for k, v in asdict(self.settings).items() if k != "offload"})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Collective. A step with inf or NaN in any rank's gradient is skipped on all. Uses up the gradients."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self._commit()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._engine is not None:
            self._engine.discard()
        self._forget_step()

    @torch.no_grad()
    def _prepare(self) -> float:
        """Collective. The unscaled norm of the averaged gradient so far."""
        return self.engine.prepare(self._clip_limit(), self._loss_scale)

    @torch.no_grad()
    def _commit(self) -> None:
        self.step_was_skipped = not self.engine.commit(self._hyperparameters(), self._clip_limit(), self._loss_scale)
        self._forget_step()

    def _hyperparameters(self) -> list[dict[str, Any]]:
        """For the step that is being committed."""
        return self.param_groups

    def _clip_limit(self) -> float | None:
        """The lower of the setting and of what this step has been asked for. 0 stands for none."""
        return min(filter(None, (self._max_norm, self.settings.max_grad_norm)), default=None)

    def _forget_step(self) -> None:
        self._max_norm = self._loss_scale = None
        super().zero_grad()

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. Every rank has its own, and must save it."""
        # Distributed checkpoints drop unknown top-level keys, and FSDP1 refuses state that is not parameter-shaped.
        groups, first = [], 0
        for group in self.param_groups:
            groups.append({**group, "params": list(range(first, first + len(group["params"])))})
            first += len(group["params"])
        if self._engine is not None:  # Accelerate saves and loads an optimizer before DeepSpeed has attached it.
            groups[0]["lowrank"] = {pieces.piece_key(): pieces.save_piece(self.engine)}
        return {"state": {}, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Collective."""
        groups = state_dict.get("param_groups", [])
        if self._engine is None and groups and "lowrank" not in groups[0] and not state_dict["state"]:
            self.load_groups(groups)
            return
        with on_every_rank():
            if not groups or "lowrank" not in groups[0]:
                raise LowRankError(
                    "This is not LowRankAdam's state. To start from another optimizer's checkpoint, load the weights "
                    "only."
                )
            self.check_groups(groups)
        pieces.load_pieces(self.engine, list(groups[0]["lowrank"].values()))
        self.load_groups(groups)

    def check_groups(self, groups: list[dict[str, Any]]) -> None:
        if len(groups) != len(self.param_groups):
            raise LowRankError(
                f"The checkpoint has {len(groups)} parameter groups and the optimizer has {len(self.param_groups)}. "
                "Use the same groups as when it was saved."
            )

    def load_groups(self, groups: list[dict[str, Any]]) -> None:
        for group, saved in zip(self.param_groups, groups):
            group.update({k: v for k, v in saved.items() if k not in ("params", "param_names", "lowrank")})
        self.zero_grad()
