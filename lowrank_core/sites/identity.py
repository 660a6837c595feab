"""What makes a run this run, and how a site founds it or is told that it does not belong."""

import secrets
from collections.abc import Mapping
from typing import Any

import msgspec
import safetensors.torch
import torch
from msgspec import Struct
from torch import Tensor

from lowrank_core.codecs.levels import LEVELS
from lowrank_core.comm.agreement import gather_json
from lowrank_core.comm.replicas import INTEGERS
from lowrank_core.engine.parts import Parts
from lowrank_core.errors import LowRankError
from lowrank_core.layout.shard import Layout, Shard
from lowrank_core.planning.syncs import Fragment, SyncPlan
from lowrank_core.spans import Span
from lowrank_core.strategies.local_steps.shared import SharedWeights

from .records import digest
from .store import Store

AGREED_SETTINGS = ("rule", "local_steps", "outer_lr", "outer_momentum", "dense")
_BLOCK = 1 << 22

StoredFragment = tuple[str, int, int, int, float]


class Run(Struct):
    """The object `run`. It has all that is needed to read the weights without the model."""

    id: str
    founder: str
    facts: dict[str, str]
    """What all sites must agree on, in words."""
    shapes: dict[str, tuple[int, ...]]
    parts: list[list[StoredFragment]]
    dtype: str
    outer: tuple[float, float]
    first_weights: str
    frozen: dict[str, tuple[int, int]]
    """Each frozen weight's checksum in bf16 and in fp16, since sites may differ in dtype."""
    origin: str | None
    """The run from whose checkpoint this one was founded."""
    last_step: int | None = None

    def fragments(self) -> list[list[Fragment]]:
        return [
            [Fragment(name, Span(start, stop), bits, share, LEVELS) for name, start, stop, bits, share in part]
            for part in self.parts
        ]


async def read_run(store: Store) -> Run | None:
    """If there is a run, the store's keys are counted from its folder from then on."""
    store.prefix = ""
    stored = await store.read("run")
    run = None if stored is None else msgspec.json.decode(stored, type=Run)
    store.prefix = "" if run is None else f"{run.id}/"
    return run


def facts_of(parts: Parts) -> dict[str, str]:
    shapes = [[shard.name, shard.info.shape, shard.info.embedding] for shard in parts.shards]
    numel, shapes_digest = sum(shard.info.numel for shard in parts.shards), digest(msgspec.json.encode(shapes))[:8]
    facts = {"the model": f"{numel:,} trained parameters, with names and shapes {shapes_digest}"}
    facts |= {f"the setting {key!r}": str(getattr(parts.settings, key)) for key in AGREED_SETTINGS}
    facts |= {"the dtype of the shared weights": str(parts.layout.dtype), "'wire_bits'": str(parts.plan.bits)}
    return facts | {"the bytes of a step, from 'bits' or from 'compression' and the dtype": str(parts.plan.fixed_bytes)}


def own_run(parts: Parts, shared: SharedWeights, facts: dict[str, str], origin: str | None) -> Run:
    """Return the run that this site would found. Collective in the site."""
    assert isinstance(parts.plan, SyncPlan)
    shared.wait_for_copies()
    sums = [checksums(tensors, parts.layout) for tensors in (shared.weights, shared.momenta)]
    return Run(
        id=gather_json(secrets.token_hex(8))[0],
        founder=parts.settings.founder or "",
        facts=facts,
        shapes={shard.name: shard.info.shape for shard in parts.shards},
        parts=[[(each.name, *each.span, each.bits, each.share) for each in part] for part in parts.plan.parts],
        dtype=str(parts.layout.dtype).removeprefix("torch."),
        outer=shared.outer_step_in_use(),
        first_weights=digest(msgspec.json.encode(sums)),
        frozen=_frozen_checksums(parts),
        origin=origin,
    )


def require_to_belong(own: Run, run: Run, store: str) -> None:
    if own.origin not in (None, run.id, run.origin):
        raise LowRankError(
            f"This site has loaded a checkpoint of the run {own.origin}, and {store} holds the run {run.id}. Start "
            "it with no checkpoint to join that, or name the store of its own run."
        )
    differences = [("the setting 'founder'", own.founder or run.founder, run.founder)]
    differences += [(name, value, run.facts.get(name, value)) for name, value in own.facts.items()]
    for name, here, there in differences:
        if here != there:
            raise LowRankError(
                f"This site does not fit the run in {store}: {name} is {here} here, and {there} there. Make them "
                "equal, or give another run a store of its own."
            )
    for name in sorted(own.frozen.keys() | run.frozen.keys()):
        if not any(here == there for here, there in zip(own.frozen.get(name, ()), run.frozen.get(name, ()))):
            raise LowRankError(
                f"The frozen weight {name} is not that of the run in {store}. Frozen weights are not sent, so load the "
                f"same ones as the site {run.founder!r} has, or make them with its seed."
            )


def _frozen_checksums(parts: Parts) -> dict[str, tuple[int, int]]:
    """Collective in the site."""
    frozen = [shard for shard in parts.layout.shards if shard.name not in parts.roles]
    weights = {shard: shard.weight() for shard in frozen}
    in_bf16, in_fp16 = (checksums(weights, parts.layout, dtype) for dtype in (torch.bfloat16, torch.float16))
    return {shard.name: pair for shard, pair in zip(frozen, zip(in_bf16, in_fp16))}


def checksums(spans: Mapping[Shard, Tensor], layout: Layout, dtype: torch.dtype | None = None) -> list[int]:
    """Return a checksum of each tensor, from each rank's span of it. No sharding changes it. Collective in the site."""
    own = []
    for shard, values in spans.items():
        total, span = 0, shard.weight_span
        is_repeated = span in layout.node_spans[shard.name].weight[: layout.topology.local_rank]
        for block in () if is_repeated else span.blocks(_BLOCK):
            numbers = block.within(span).of(values).to(layout.device)
            numbers = numbers.to(dtype) if dtype and numbers.is_floating_point() else numbers
            odd = torch.arange(2 * block.start + 1, 2 * block.stop, 2, device=layout.device)
            total += int((numbers.view(INTEGERS[numbers.element_size()]) * odd).sum())
        own.append(total)
    return [sum(by_rank) % 2**63 for by_rank in zip(*gather_json(own))]


def pack_buffers(layout: Layout) -> tuple[str, bytes]:
    """Return the key and the content of an object that has this rank's buffers."""
    content = safetensors.torch.save({name: each.cpu().contiguous().clone() for name, each in layout.buffers().items()})
    return f"buffers/{digest(content)}", content


def take_buffers(content: bytes, layout: Layout) -> list[str]:
    """Give the model the run's buffers, and return the names of those that have changed by it."""
    theirs: dict[str, Any] = safetensors.torch.load(content)
    own = layout.buffers()
    for name in sorted(own.keys() | theirs.keys()):
        if name not in own or name not in theirs or own[name].shape != theirs[name].shape:
            raise LowRankError(f"The buffer {name} is not the same shape here as in the run. Build the same model.")
    changed = [name for name, each in own.items() if not torch.equal(each.cpu(), theirs[name].to(each.dtype))]
    for name in changed:
        own[name].detach().copy_(theirs[name])
    return changed
