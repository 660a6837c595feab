"""Follows what else a script does with the model, and guards against training that would go wrong in silence."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .comm.agreement import gather_json
from .comm.replicas import checksum
from .engine.engine import Engine
from .errors import LowRankError
from .layout.shard import Shard
from .patches import LIBRARY_PATCHES

ATTACHED: "weakref.WeakKeyDictionary[Any, None]" = weakref.WeakKeyDictionary()
"""lowrank's optimizers that have a hold on a model. A set's order would differ between ranks, and with it the order of
their collectives."""
ON_NEW_GROUP: list[Callable[[Optimizer], None]] = []
"""The last of these is told whenever a stock optimizer has been given a group, as each is while it is being made."""


def training(params: Iterable[Tensor]) -> list[Any]:
    """Return the attached optimizers that train any of these."""
    given = set(params)
    return [each for each in list(ATTACHED) if any(shard.param in given for shard in each.engine.shards)]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def is_stock(optimizer: Optimizer) -> bool:
    """Return whether it steps by itself: it has nothing to do with lowrank, and has no optimizers inside it."""
    members = [value[0] if isinstance(value, list | tuple) and value else value for value in vars(optimizer).values()]
    return not hasattr(optimizer, "make_way") and not any(isinstance(member, Optimizer) for member in members)


def redirect() -> None:
    if not LIBRARY_PATCHES.is_first("other optimizers, loads and zeroing"):
        return
    LIBRARY_PATCHES.around(Optimizer, "add_param_group")(_note_the_group)
    LIBRARY_PATCHES.keep(register_optimizer_step_pre_hook(_refuse_a_step_without_averages))
    LIBRARY_PATCHES.around(nn.Module, "load_state_dict")(_note_the_load)
    LIBRARY_PATCHES.around(nn.Module, "zero_grad")(_zero_grad)


def _note_the_group(add_param_group: Callable[..., None], optimizer: Optimizer, param_group: dict[str, Any]) -> None:
    add_param_group(optimizer, param_group)
    if not is_stock(optimizer):
        return
    for ours in training(optimizer.param_groups[-1]["params"]):
        if ours.engine.pending is None:
            ours.make_way()
    if ON_NEW_GROUP:
        ON_NEW_GROUP[-1](optimizer)


def _refuse_a_step_without_averages(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if is_stock(optimizer) and training(parameters_of(optimizer)):
        raise LowRankError(
            f"{type(optimizer).__name__} is about to step, but only lowrank's optimizer averages the gradients of its "
            "parameters. Call detach() on that one before the backward pass, or give each parameter to one optimizer."
        )


def _note_the_load(load_state_dict: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    for ours in training(module.parameters()):
        ours.engine.strategy.before_weights_are_loaded()
    return load_state_dict(module, *args, **kwargs)


def _zero_grad(zero_grad: Callable[..., None], module: nn.Module, set_to_none: bool = True) -> None:
    params = list(module.parameters())
    with ExitStack() as stack:
        for ours in training(params):
            stack.enter_context(ours.zeroing(params, set_to_none))
        zero_grad(module, set_to_none)


def require_synchronised(engine: Engine) -> None:
    """Collective, after a step. Nobody averages the gradients of parameters that lowrank's optimizer does not hold.

    It looks at their weights, so a script that averages them itself passes. That waits for the device, so it is done
    only when the step's number is a power of two or a multiple of `check_every`.
    """
    step, every = engine.strategy.common_steps, engine.settings.check_every
    others = [shard for shard in engine.layout.shards if shard.name not in engine.roles and shard.param.requires_grad]
    if not others or not every or (step.bit_count() != 1 and step % every):
        return
    engine.layout.fetch_weights()
    held = [shard for shard in others if not shard.is_elsewhere]
    seen: dict[tuple[str, int, int], int] = {}
    for theirs in gather_json(list(map(_fingerprint, held)), engine.layout.topology.holders):
        for name, start, stop, total in theirs:
            if seen.setdefault((name, start, stop), total) != total:
                raise LowRankError(
                    f"{name} differs between ranks: something other than lowrank trains it, and nobody averages its "
                    'gradient. Give it to lowrank\'s optimizer, in a group of its own; for Muon, set rule="muon".'
                )


def _fingerprint(shard: Shard) -> tuple[str, int, int, int]:
    """Return a checksum of all that this rank has of a weight, with its name and span."""
    if type(shard.param) is nn.Parameter and shard.param.shape == torch.Size(shard.info.shape):
        return shard.name, 0, shard.info.numel, int(checksum(shard.param))
    return shard.name, *shard.weight_span, int(checksum(shard.weight()))
