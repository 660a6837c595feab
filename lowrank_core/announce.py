"""What lowrank says by itself: that it is on, and that a library is of a release that it was not made for."""

import re
import warnings

from .comm.collectives import world_rank
from .engine.engine import Engine
from .errors import LowRankError
from .log import logger

SUPPORTED = {"torch": ("2.11", "2.15"), "deepspeed": ("0.18.4", "0.21")}
"""The oldest release that works, and the first that is not known to. setup.cfg has the same."""


def check_release(library: str, version: str) -> None:
    oldest, beyond = SUPPORTED[library]
    fix = f'Run pip install "{library}>={oldest},<{beyond}".'
    if _numbers(version) < _numbers(oldest):
        raise LowRankError(f"lowrank needs {library} {oldest} or later, and this is {version}. {fix}")
    if _numbers(version) >= _numbers(beyond):
        warnings.warn(
            f"lowrank relies on internals of {library}, and has not been checked against {version}. {fix} To stay on "
            "it, first run lowrank check, which compares each back end with the reference.",
            stacklevel=1,
        )


def announce(engine: Engine) -> None:
    if world_rank():
        return
    layout, plan, topology = engine.layout, engine.plan, engine.layout.topology
    compressed = sum(matrix.numel for matrix in plan.matrices.values()) / sum(s.info.numel for s in engine.shards)
    dtype = str(layout.gradient_dtype).removeprefix("torch.")
    local_steps = engine.settings.local_steps
    how = f"{local_steps} local steps" if local_steps else f"{compressed:.1%} of the weights compressed"
    of_the_script = [type(role.optimizer).__name__ for role in engine.roles.values() if role.optimizer]
    rules = " and ".join(dict.fromkeys(of_the_script or sorted(plan.rules.values(), reverse=True)))
    line = (
        f"lowrank is on: {layout.name}, {topology.nodes} × {topology.node_size} ranks (nodes × ranks in each), rule "
        f"{rules}, {how}. Planned between nodes: {plan.planned_bits:.3g} bits a parameter a step, "
        f"{plan.all_reduce_bytes / plan.average_bytes:.3g}× fewer gradient bytes than an all-reduce in {dtype}"
    )
    if engine.settings.store:
        line += f", as the site {engine.settings.site!r} in {engine.settings.store}"
    elif topology.nodes == 1:
        line += ", once there is a second node"
    elif not layout.replicated:
        line += ", and all gathers of weights"
    logger.info("%s.", line)
    if not plan.matrices and not local_steps:
        warnings.warn(
            "No trainable matrix is large enough to compress, so all gradients are sent dense, in 16 bits. "
            "The 'compress' setting names matrices to compress all the same.",
            stacklevel=1,
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
