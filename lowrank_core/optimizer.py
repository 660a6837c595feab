"""The `torch.optim.Optimizer` that users see. A back end binds it to a model."""

import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from . import trainer, watch
from .announce import announce, check_release
from .binding import Binding, LayOut
from .comm.agreement import gather_json, on_every_rank, require_agreement
from .comm.collectives import world_size
from .engine.engine import Engine
from .engine.exchange import Averages
from .engine.vote import Intent
from .errors import LowRankError
from .layout.shard import Layout
from .meter import Meter
from .method import muon
from .patches import LIBRARY_PATCHES
from .settings import Settings, check_muon_options, read_settings
from .stats import Stats
from .storage import pieces, state_dicts

GROUP_SETTINGS = ("lr", "betas", "eps", "weight_decay")
OWN_TO_A_NODE = ("offload", "metrics")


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
    stands_in = False
    """Whether it has replaced a script's own optimizer, whose checkpoints it may be given."""
    nodes_own: Sequence[torch.optim.Optimizer] = ()
    """With local steps, the script's optimizers that step some of its groups."""

    def __init__(self, params: Iterable[Any], **settings: Any) -> None:
        check_release("torch", torch.__version__)
        self.settings = read_settings(settings)
        self._binding: Binding | None = None
        self._is_detached = False
        self._max_norm: float | None = None
        self._loss_scale: float | None = None
        self._saved: state_dicts.Pieces = {}
        """For the next `state_dict`, in the place of this rank's own piece."""
        self.step_was_skipped = False
        super().__init__(params, group_defaults(self.settings))
        self.state = state_dicts.no_state(self.param_groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """On every rank. Its parameters are trained from the next `step` on."""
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
        return self._attached_binding().engine

    def _attached_binding(self) -> Binding:
        if self._binding is None:
            raise LowRankError(
                "This optimizer is not attached to a model. Pass it to deepspeed.initialize, or, without DeepSpeed, "
                "make it with fsdp_lowrank.wrap(model). A copy of an optimizer is good only for its state_dict()."
            )
        return self._binding

    @property
    def binding(self) -> Binding:
        """For what communicates."""
        has_successor = self not in watch.ATTACHED and watch.training(watch.parameters_of(self))
        if self._is_detached or has_successor:
            raise LowRankError(
                "This optimizer has let go of its model, by detach() or because a newer one was made for the model. "
                "A model has one: use the newer, or make another and load this one's state_dict() into it."
            )
        return self._attached_binding()

    @property
    def trained(self) -> dict[torch.Tensor, int]:
        """Each trainable parameter, with the index of its group."""
        return {p: index for index, group in enumerate(self.param_groups) for p in group["params"] if p.requires_grad}

    @property
    def stats(self) -> Stats:
        return self.engine.stats

    def bind(self, model: nn.Module, lay_out: LayOut) -> None:
        """For back ends. Collective."""
        with on_every_rank():
            if self._binding is not None:
                raise LowRankError("This optimizer is already attached to a model. Make a new one for each model.")
            self.meter = Meter(self.settings.metrics)
        keys = [*self.defaults, "use_muon"]
        require_agreement({f"the setting {k!r}": v for k, v in asdict(self.settings).items() if k not in OWN_TO_A_NODE})
        require_agreement(
            {f"{key!r} of group {i}": str(g.get(key)) for i, g in enumerate(self.param_groups) for key in keys}
        )
        if self.settings.lighthouse:
            self.settings = replace(self.settings, node_size=self.settings.node_size or world_size())
        lay_out = partial(self._lay_out_and_watch, model, lay_out)
        older = watch.training(model.parameters())
        for each in older:
            each.make_way()  # It can take the model back if this one is refused.
        self._binding = Binding(lambda: self.param_groups, self.settings, lay_out, self.nodes_own)
        for each in older:
            each.detach()
        self._take_hold()
        announce(self.engine)

    def _lay_out_and_watch(self, model: nn.Module, lay_out: LayOut, trained: Collection[torch.Tensor]) -> Layout:
        def at_a_site(model: nn.Module, args: Any, kwargs: Any) -> None:
            if not torch.compiler.is_compiling() and torch.is_grad_enabled():
                self.engine.before_forward()
                layout.tokens.add(args, kwargs)

        layout = lay_out(trained)
        if self.settings.lighthouse:
            layout.patches.before_forward(model, at_a_site, with_kwargs=True)
        self.meter.watch(model, layout)
        return layout

    def shared_weights(self) -> AbstractContextManager[None]:
        """Inside this block the model has the weights that all nodes agree on. For all ranks of a node together.

        Nothing crosses between nodes. Without local steps, the model always has them.
        """
        return self.engine.showing_shared_weights() if self in watch.ATTACHED else nullcontext()

    def synchronize(self) -> None:
        """On every rank. With local steps, give all nodes the mean of their weights, as at the end of a run."""
        if self in watch.ATTACHED:
            self.engine.synchronize()

    def detach(self) -> None:
        """Give the model back as it was, on every rank. Gradients that no step has used are dropped.

        `stats` and `state_dict` can still be read.
        """
        self._is_detached = self._binding is not None
        self.make_way()

    def make_way(self) -> None:
        """For a dense optimizer of the same parameters. If this one steps after all, it takes the model back."""
        if self in watch.ATTACHED:
            self.engine.before_letting_go()
        self.let_go()

    def let_go(self) -> None:
        """With no collective."""
        if self._binding is not None and self in watch.ATTACHED:
            del watch.ATTACHED[self]
            self._binding.close()
            self._let_go_of_libraries()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Collective. A step with inf or NaN in any rank's gradient is skipped on all. Uses up the gradients."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self._commit()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self in watch.ATTACHED:
            self.engine.discard()
        self._forget_step()

    def _take_hold(self) -> None:
        if self not in watch.ATTACHED:
            watch.ATTACHED[self] = None
            self._let_go_of_libraries = LIBRARY_PATCHES.hold(self)
            self._patch_libraries()

    def _patch_libraries(self) -> None:
        watch.watch_other_optimizers_and_loads()
        trainer.redirect()

    @torch.no_grad()
    def _prepare(self, commits: bool = False) -> Averages:
        """Collective. The averages of the gradients so far."""
        binding = self.binding
        self._take_hold()
        return binding.prepare(Intent(self._clip_limit(), self._loss_scale, commits))

    @torch.no_grad()
    def _commit(self) -> None:
        averages, groups, self._saved = self._prepare(commits=True), self._hyperparameters(), {}
        loss = self.meter.take_loss(self._loss_scale or 1.0)
        if not averages.vote.intent.has_gradient:
            self.engine.commit_nothing()
            self.step_was_skipped = False
            warnings.warn(
                "optimizer.step() found no gradient on any rank, and changed nothing. Call it after backward(), with "
                "no zero_grad() or other step() between the two, and check that the loss depends on its parameters.",
                stacklevel=1,
            )
        else:
            self.step_was_skipped = not self.engine.commit(averages, groups)
            self.meter.step_ended(self.engine, loss, groups[0]["lr"])
        self._forget_step()
        watch.require_synchronised(self.engine)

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
        """This rank's state. Every rank has its own, and must save it; but see `consolidate_state_dict`."""
        return state_dicts.build(self.param_groups, self.saved_pieces())

    def saved_pieces(self) -> state_dicts.Pieces:
        # Accelerate saves and loads an optimizer before DeepSpeed has attached it.
        return self._saved if self._saved or self._binding is None else state_dicts.own_piece(self.engine)

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Collective. Until the next step, `state_dict()` on a node's first rank has the state of the whole node.

        That is enough to resume from. Nothing crosses between nodes, so it lacks the residuals of the others.
        """
        if to != 0:
            raise LowRankError(f"State is consolidated on the first rank of each node, not on {to}. Save on rank 0.")
        self._saved = state_dicts.pieces_of_node(self.binding.engine)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Collective."""
        groups, saved = state_dict.get("param_groups", []), state_dicts.find_pieces(state_dict)
        if self._binding is None and groups and not saved and not state_dicts.is_another_optimizers(state_dict):
            self.load_groups(groups)
            return
        with on_every_rank():
            if not groups or not (saved or self.stands_in):
                raise LowRankError(
                    "This is not LowRankAdam's state. To start from another optimizer's checkpoint, load the weights "
                    "only."
                )
            self.check_groups(groups)
        if saved or state_dicts.is_another_optimizers(state_dict):
            self.load_pieces(saved)
        self.load_groups(groups)

    def load_pieces(self, saved: state_dicts.Pieces) -> None:
        """Collective. One that stands in goes on without the state where a script has no way to give it."""
        with on_every_rank():
            unpacked = state_dicts.unpack(saved)
        if self.stands_in and all(gather_json(not saved)):
            state_dicts.warn_of_fresh_state(state_dicts.NOT_LOWRANKS)
        elif self.stands_in and all(gather_json(state_dicts.is_only_rank_0(saved, unpacked))):
            state_dicts.warn_of_fresh_state(state_dicts.ONLY_RANK_0)
        else:
            pieces.load_pieces(self.binding, unpacked)
            self.engine.masters.remainders_were_loaded()

    def check_groups(self, groups: list[dict[str, Any]]) -> None:
        state_dicts.check_groups(self.param_groups, groups)

    def load_groups(self, groups: list[dict[str, Any]]) -> None:
        state_dicts.load_groups(self.param_groups, groups)
        self._saved = {}
        self.zero_grad()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the groups and this rank's state, and no model."""
        unattached = {"_binding": None, "_is_detached": False, "_max_norm": None, "_loss_scale": None}
        own = {"settings": self.settings, "step_was_skipped": self.step_was_skipped, "_saved": self.saved_pieces()}
        return super().__getstate__() | unattached | own
