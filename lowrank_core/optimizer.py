"""The `torch.optim.Optimizer` that users see. A back end binds it to a model."""

import warnings
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from . import site_trainers, trainers, watch
from ._torch import load_with_hooks, state_dict_with_hooks
from .announce import announce, check_release
from .binding import Binding, LayOut
from .comm.agreement import gather_json, on_every_rank, require_agreement
from .comm.collectives import world_size
from .drops import Drops
from .engine.engine import Engine
from .engine.pending import Averages
from .engine.vote import Intent
from .errors import LowRankError
from .groups import check_group, group_defaults
from .layout.shard import Layout
from .layout.tokens import main_input
from .meter import Meter
from .patches import LIBRARY_PATCHES
from .settings import read_settings
from .stats import Stats
from .storage import pieces, state_dicts
from .visible_state import VisibleState

OWN_TO_A_NODE = ("offload", "metrics")


class LowRankOptimizer(torch.optim.Optimizer):
    stands_in = False
    """Whether it has replaced a script's own optimizer, whose checkpoints it may be given."""
    script_optimizers: Sequence[torch.optim.Optimizer] = ()
    """With local steps, the script's optimizers, if they step its groups."""

    def __init__(self, params: Iterable[Any], **settings: Any) -> None:
        check_release("torch", torch.__version__)
        self.settings = read_settings(settings)
        self._binding: Binding | None = None
        self.is_detached = False
        self._max_norm: float | None = None
        self._loss_scale: float | None = None
        self._saved: state_dicts.Pieces = {}
        """For the next `state_dict`, in the place of this rank's own piece."""
        self._visible_state = VisibleState(self._holder_of)
        self._drops = Drops()
        self.step_was_skipped = False
        super().__init__(params, group_defaults(self.settings))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """On every rank. Its parameters are trained from the next `step` on."""
        check_group(param_group, self.settings)
        super().add_param_group(param_group)
        for key, value in group_defaults(self.settings, param_group.get("rule")).items():
            param_group.setdefault(key, value)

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
        """Return the binding, for a caller that is about to communicate."""
        has_successor = self not in watch.ATTACHED and watch.training(watch.parameters_of(self))
        if self.is_detached or has_successor:
            raise LowRankError(
                "This optimizer has let go of its model, by detach() or because a newer one was made for the model. "
                "A model has one: use the newer, or make another and load this one's state_dict() into it."
            )
        return self._attached_binding()

    @property
    def trained(self) -> set[Tensor]:
        """Return the trainable parameters whose gradients are averaged."""
        return {param for param in self._attached_binding().held if param.requires_grad}

    @property
    def stats(self) -> Stats:
        return self.engine.stats

    def set_bits(self, bits: float) -> None:
        """Change the budget. Every rank calls this with the same number. It counts from the next step that begins."""
        if not self.binding.is_open:
            raise LowRankError("Another optimizer is training this model. Call set_bits after this one's next step.")
        self._notice_a_drop()
        self.follow_state()
        self.binding.budget.set_bits(bits)
        self.show_state()

    @property
    def site_seed(self) -> int:
        """Return a seed for the order of the data, which differs from site to site. It is 0 if this job is no site."""
        return zlib.crc32(self.settings.site.encode()) % 2**31 if self.settings.site else 0

    @property
    def site(self) -> Any:
        """For trainers. Return the `SiteSyncs`, if this job is a site."""
        return getattr(self.engine.strategy, "syncs", None) if self.settings.store else None

    def model_is_training(self) -> bool:
        """At a site. Wrappers do not follow when a script switches the model inside them, so the layers are asked."""
        return any(layer.training for layer in self._layers)

    def bind(self, model: nn.Module, lay_out: LayOut) -> None:
        """For back ends. Collective."""
        with on_every_rank():
            if self._binding is not None:
                raise LowRankError("This optimizer is already attached to a model. Make a new one for each model.")
            self.meter = Meter(self.settings.metrics)
        require_agreement({f"the setting {k!r}": v for k, v in asdict(self.settings).items() if k not in OWN_TO_A_NODE})
        if self.settings.store:
            self.settings = replace(self.settings, node_size=self.settings.node_size or world_size())
        lay_out = partial(self._lay_out_and_watch, model, lay_out)
        older = watch.training(model.parameters())
        for each in older:
            each.make_way()  # It can take the model back if this one is refused.
        self._binding = Binding(lambda: self.param_groups, self.settings, lay_out, self.script_optimizers)
        for each in older:
            each.detach()
        self._take_hold()
        self.show_state()
        announce(self.engine)

    def _options_of_groups(self) -> dict[str, str]:
        keys, groups = [*self.defaults, "use_muon"], enumerate(self.param_groups)
        return {f"{key!r} of group {index}": str(group.get(key)) for index, group in groups for key in keys}

    def _lay_out_and_watch(self, model: nn.Module, lay_out: LayOut, trained: Collection[torch.Tensor]) -> Layout:
        def at_a_site(model: nn.Module, args: Any, kwargs: Any) -> None:
            if not torch.compiler.is_compiling() and torch.is_grad_enabled():
                self.engine.strategy.before_forward()
                layout.tokens.add(args, kwargs)
                self.site.batches.add(main_input(args, kwargs))

        layout = lay_out(trained)
        if self._binding is None:  # Later, the nodes' schedules may have moved apart.
            with ExitStack() as on_failure:
                on_failure.push(layout.patches)
                require_agreement(self._options_of_groups(), among=layout.topology.holders)
                on_failure.pop_all()
        if self.settings.store:
            layout.patches.before_forward(model, at_a_site, with_kwargs=True)
            self._layers = [module for module in model.modules() if next(module.children(), None) is None]
        self.meter.watch(model, layout)
        if self.settings.local_steps:
            trainers.watch_exports(self, model, layout.patches)
        return layout

    def shared_weights(self) -> AbstractContextManager[None]:
        """Inside this block the model has the weights that all nodes agree on. For all ranks of a node together.

        Nothing crosses between nodes. Without local steps, the model always has them.
        """
        return self.engine.strategy.showing_shared_weights() if self in watch.ATTACHED else nullcontext()

    def synchronize(self) -> None:
        """On every rank. With local steps, give all nodes the mean of their weights, as at the end of a run."""
        if self in watch.ATTACHED:
            self._notice_a_drop()
            self.engine.strategy.synchronize()

    def end_training(self) -> None:
        """For trainers. It is `synchronize`, but a site that has loaded its best checkpoint does not join again."""
        if self.site is None or self.site.has_joined:
            self.synchronize()

    def detach(self) -> None:
        """Give the model back as it was, on every rank. Gradients that no step has used are dropped.

        `stats` and `state_dict` can still be read.
        """
        self.is_detached = self._binding is not None
        self.make_way()

    def make_way(self) -> None:
        """For a dense optimizer of the same parameters. If this one steps after all, it takes the model back."""
        if self in watch.ATTACHED:
            self.engine.strategy.before_letting_go()
        self.release_model()

    def release_model(self) -> None:
        """Remove our hooks from the model. It does not communicate, so one rank may call it alone."""
        if self._binding is not None and self in watch.ATTACHED:
            del watch.ATTACHED[self]
            self._binding.close()
            for shard in self.engine.shards if self.engine.pending is not None else ():
                shard.param.grad = None
            self._let_go_of_libraries()

    @torch.compiler.disable
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Collective. A step with inf or NaN in any rank's gradient is skipped on all.

        The gradients stay in `.grad` until the next pass, which does not add to them.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        if not self._drops.has_ended_step(self.engine):
            self._commit()
        self._drops.note_step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        with self.zeroing(watch.parameters_of(self), set_to_none):
            super().zero_grad(set_to_none)

    @contextmanager
    def zeroing(self, params: Collection[Tensor], set_to_none: bool = True) -> Iterator[None]:
        """For a block that zeroes these gradients. If that drops a whole step's, it is collective and ends it."""
        drops_step = self._would_drop_a_step(set(params))
        if drops_step:
            self.engine.pending_step().before_drop()
        yield
        if drops_step:
            self._commit(skips=True)
        if self in watch.ATTACHED and not set_to_none:
            self.engine.layout.gradients.keep_spent()

    def before_forward(self) -> None:
        """For back ends, before each forward pass with gradients."""
        self._notice_a_drop()
        if self.engine.pending is None:
            self.follow_state()
        self._drops.note_forward(self.engine)
        self.engine.before_forward()

    def follow_state(self) -> None:
        """Take over what the script has replaced or deleted in `state`."""
        self._visible_state.follow_script()

    def show_state(self) -> None:
        """Bring `state` up to date, after the engine may have been replaced."""
        if not self.script_optimizers:
            self._visible_state.show(self._attached_binding())

    def _holder_of(self, param: Tensor) -> torch.optim.Optimizer:
        return self

    def _would_drop_a_step(self, zeroed: Collection[Tensor]) -> bool:
        return self in watch.ATTACHED and self._drops.would_end_step(self.engine, zeroed)

    def _notice_a_drop(self) -> None:
        """The script may have set every `.grad` to None by hand."""
        if self._would_drop_a_step(()) and self.engine.pending_step().had_gradients:
            self._commit(skips=True)

    def _take_hold(self) -> None:
        if self not in watch.ATTACHED:
            watch.ATTACHED[self] = None
            self._let_go_of_libraries = LIBRARY_PATCHES.hold(self)
            self._patch_libraries()

    def _patch_libraries(self) -> None:
        watch.redirect()
        trainers.redirect()
        if self.settings.store:
            site_trainers.redirect()

    @torch.no_grad()
    def _prepare(self, commits: bool = False, skips: bool = False) -> Averages:
        """Collective. Return the averages of the gradients so far."""
        binding = self.binding
        self._take_hold()
        self.follow_state()
        vetoes = skips and self._drops.must_veto(self.engine)
        rates = tuple(float(group.get("lr") or 0) for group in self._hyperparameters())
        averages = binding.prepare(Intent(self._clip_limit(), self._loss_scale, commits, skips, vetoes, rates=rates))
        self.show_state()
        return averages

    def _commit(self, skips: bool = False) -> None:
        self._begin_commit(skips)
        self._end_commit()

    @torch.no_grad()
    def _begin_commit(self, skips: bool = False) -> None:
        averages, self._saved = self._prepare(commits=True, skips=skips), {}
        engine, vote = self.engine, averages.vote
        self._loss = self.meter.take_loss(engine.pending_step().unscaled_by * (self._loss_scale or 1.0))
        self._is_a_step = vote.has_gradient and not vote.all_skip
        self.meter.step_begins(engine.stats)
        engine.begin_commit(averages, self._hyperparameters())
        self.step_was_skipped = self._is_a_step and engine.last_update is None
        if engine.last_update is not None and not self.script_optimizers:
            self.binding.own.step(*engine.last_update)
        if skips:
            self._drops.note_drop(engine, vote)
        if not vote.has_gradient and not skips:
            warnings.warn(
                "optimizer.step() found no gradient on any rank, and changed nothing. Call it after backward(), with "
                "no zero_grad() or other step() between the two, and check that the loss depends on its parameters.",
                stacklevel=1,
            )

    @torch.no_grad()
    def _end_commit(self) -> None:
        self.engine.end_commit()
        self.show_state()
        if self._is_a_step:
            self.meter.step_ended(self.engine, self._loss, self._hyperparameters()[0].get("lr") or 0)
        self._forget_step()
        if self._is_a_step:
            watch.require_synchronised(self.engine)

    def _hyperparameters(self) -> list[dict[str, Any]]:
        """Return the groups as they are for the step that is being committed."""
        return self.param_groups

    def _clip_limit(self) -> float | None:
        """Return the lower of the setting and of what this step has been asked for. 0 stands for none."""
        return min(filter(None, (self._max_norm, self.settings.max_grad_norm)), default=None)

    def _forget_step(self) -> None:
        self._max_norm = self._loss_scale = None

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's state, with no collective. Under DDP, rank 0's is enough to go on from."""
        return state_dict_with_hooks(self, lambda: state_dicts.build(self.param_groups, self.saved_pieces()))

    def saved_pieces(self) -> state_dicts.Pieces:
        # Accelerate saves and loads an optimizer before DeepSpeed has attached it.
        if self._saved or self._binding is None:
            return self._saved
        self.follow_state()
        return state_dicts.own_piece(self._binding)

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Collective. Until the next step, `state_dict()` on a node's first rank has the state of the whole node.

        That is enough to resume from. Nothing crosses between nodes, so it lacks the residuals of the others.
        """
        if to != 0:
            raise LowRankError(f"State is consolidated on the first rank of each node, not on {to}. Save on rank 0.")
        self._saved = state_dicts.pieces_of_node(self.binding)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Collective."""
        load_with_hooks(self, self._load_state_dict, state_dict)

    def _load_state_dict(self, state_dict: dict[str, Any]) -> None:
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
            self.load_unpacked(unpacked)
            self.engine.masters.remainders_were_loaded()

    def load_unpacked(self, unpacked: Sequence[pieces.Piece]) -> None:
        """Collective."""
        self.follow_state()
        try:
            pieces.load_pieces(self.binding, unpacked)
        finally:
            self.show_state()

    def check_groups(self, groups: list[dict[str, Any]]) -> None:
        state_dicts.check_groups(self.param_groups, groups)

    def load_groups(self, groups: list[dict[str, Any]]) -> None:
        state_dicts.load_groups(self.param_groups, groups)
        self._saved = {}
        self._forget_step()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the groups and this rank's state, and no model."""
        unattached = {"_binding": None, "is_detached": False, "_max_norm": None, "_loss_scale": None}
        own = {"settings": self.settings, "step_was_skipped": self.step_was_skipped, "_saved": self.saved_pieces()}
        return super().__getstate__() | unattached | own | {"_drops": Drops()}
