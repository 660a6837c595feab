"""Guards against training that would go wrong in silence, because of what else a script does with the model."""

import weakref
from collections.abc import Callable, Iterable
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
NODES_OWN: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
"""Scripts' optimizers that lowrank steps, with local steps."""


def training(params: Iterable[Tensor]) -> list[Any]:
    """The attached optimizers that train any of these."""
    given = set(params)
    return [each for each in list(ATTACHED) if any(shard.param in given for shard in each.engine.shards)]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def is_dense(optimizer: Optimizer) -> bool:
    """Whether it reads `.grad` itself: it is not lowrank's, and it does not pass its step on to optimizers in it."""
    members = [value[0] if isinstance(value, list | tuple) and value else value for value in vars(optimizer).values()]
    is_ours = hasattr(optimizer, "make_way") or optimizer in NODES_OWN
    return not is_ours and not any(isinstance(member, Optimizer) for member in members)


def watch_other_optimizers_and_loads() -> None:
    if not LIBRARY_PATCHES.is_first("other optimizers and loads"):
        return
    LIBRARY_PATCHES.around(Optimizer, "add_param_group")(_make_way)
    LIBRARY_PATCHES.keep(register_optimizer_step_pre_hook(_refuse_a_step_without_gradients))
    LIBRARY_PATCHES.around(nn.Module, "load_state_dict")(_note_the_load)


def _make_way(add_param_group: Callable[..., None], optimizer: Optimizer, param_group: dict[str, Any]) -> None:
    add_param_group(optimizer, param_group)
    for ours in training(optimizer.param_groups[-1]["params"]) if is_dense(optimizer) else ():
        if not ours.engine.arrivals:
            ours.make_way()


def _refuse_a_step_without_gradients(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if is_dense(optimizer) and training(parameters_of(optimizer)):
        raise LowRankError(
            f"{type(optimizer).__name__} is about to step, but lowrank's optimizer takes the gradients of its "
            "parameters. Call detach() on that one before the backward pass, or give each parameter to one optimizer."
        )


def _note_the_load(load_state_dict: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    for ours in training(module.parameters()):
        ours.engine.before_weights_are_loaded()
    return load_state_dict(module, *args, **kwargs)


def require_synchronised(engine: Engine) -> None:
    """Collective, after a step. Nobody averages the gradients of parameters that lowrank's optimizer does not hold.

    It looks at their weights, so a script that averages them itself passes. That waits for the device, so it is done
    only when the step's number is a power of two or a multiple of `check_every`.
    """
    step, every = engine.common_steps, engine.settings.check_every
    others = [shard for shard in engine.layout.shards if shard.name not in engine.roles and shard.param.requires_grad]
    if not others or not every or (step.bit_count() != 1 and step % every):
        return
    engine.layout.fetch_weights()
    seen: dict[tuple[str, int, int], int] = {}
    for theirs in gather_json(list(map(_fingerprint, others))):
        for name, start, stop, total in theirs:
            if seen.setdefault((name, start, stop), total) != total:
                raise LowRankError(
                    f"{name} differs between ranks: something other than lowrank trains it, and nobody averages its "
                    'gradient. Give it to lowrank\'s optimizer, in a group of its own; for Muon, set rule="muon".'
                )


def _fingerprint(shard: Shard) -> tuple[str, int, int, int]:
    """Of all that this rank has of a weight."""
    if type(shard.param) is nn.Parameter and shard.param.shape == torch.Size(shard.info.shape):
        return shard.name, 0, shard.info.numel, int(checksum(shard.param))
    return shard.name, *shard.weight_span, int(checksum(shard.weight()))
