"""The syncs of a site: it offers its deltas, and lands the entries of the run's log."""

import hashlib
import json
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from lowrank_core.codecs import levels
from lowrank_core.comm.agreement import gather_json, on_every_rank
from lowrank_core.engine.parts import Parts
from lowrank_core.errors import LostPeer, LowRankError
from lowrank_core.layout.shard import Layout
from lowrank_core.planning.syncs import SyncPlan
from lowrank_core.settings import Settings
from lowrank_core.stats import Stats
from lowrank_core.strategies.local_steps.packing import packings
from lowrank_core.strategies.local_steps.shared import SharedWeights
from lowrank_core.strategies.local_steps.syncs import Syncs

from . import carrier, timing
from .channel import Payload
from .desk import State
from .log import Entry, Head, Offer, Slot
from .member import Member
from .orders import Order, next_order
from .payloads import Payloads

PROTOCOL = 2
AGREED_SETTINGS = ("rule", "local_steps", "outer_lr", "outer_momentum")


class SiteSyncs(Syncs):
    """Every method is collective in the site. `steps` are the run's: a slow site leaves some out."""

    def __init__(self, plan: SyncPlan, parts: Parts, shared: SharedWeights) -> None:
        super().__init__(plan, parts, shared)
        settings, layout = parts.settings, parts.layout
        self._settings = settings
        self._member: Member | None = None
        """On rank 0."""
        sizes = [(shard.info.numel, shared.weights[shard], shared.momenta[shard]) for shard in shared.weights]
        self._payloads = Payloads(plan, sum(numel * (w.itemsize + m.itemsize) for numel, w, m in sizes))
        self.facts = _facts(plan, settings, layout, shared)
        """On which all sites must agree."""
        self.run: float | None = None
        self.head = Head(0, 0, "")
        self.has_joined = False
        self._name, self._offers_made = "", 0
        self._offered: dict[Slot, tuple[str, float, float, dict[int, Tensor]]] = {}
        """Each open offer's id, tokens and norm, and this rank's share of its blocks."""
        self._tokens = [0.0] * len(plan.parts)
        """That each part's delta has come from."""
        self._since = [0] * len(plan.parts)
        """The entries that had landed when each part's delta began."""
        self._versions: list[int | None] = [None] * len(plan.parts)

    def join(self, stats: Stats) -> None:
        """Returns once this site is level with the run. If there is none, one of the sites that are there founds it."""
        if self.run is None:
            fingerprints = [int(self._shared.measure(part).fingerprint) for part in self._plan.parts]
            self.head = Head(0, 0, _digest(fingerprints))
        before = self.head
        with on_every_rank():
            if self._layout.topology.local_rank == 0:
                self._member = Member(self._settings, self.facts, self.run, self.head, self._payloads)
        self._name = gather_json(self._member and self._member.desk.site)[0]
        self.has_joined = True
        self._obey(stats, lambda order: order.is_level)
        if self.head != before:  # Some of its delta may have been sent since it was saved.
            self._shared.overwrite_own()
        self._since = [self.head.entries] * self._payloads.parts
        self.steps = stats.run_steps = self.head.step

    def advance(self, stats: Stats) -> None:
        tokens = sum(gather_json(self._layout.tokens.take()))
        tokens = self._settings.site_tokens or tokens
        if not tokens and stats.steps and not any(self._tokens) and not self._offers_made:
            raise LowRankError(
                "lowrank could not count this site's tokens, as happens if the whole model is compiled, or not called "
                "with a tensor. Set 'site_tokens' to the tokens of one step, over all of the site's ranks."
            )
        self._tokens = [each + tokens for each in self._tokens]
        self.steps += 1
        own_step, offers_before, parts = self.steps, self._offers_made, self._payloads.parts

        def offer_and_wait(order: Order) -> bool:
            """A site that has fallen behind offers for as many steps ahead as it has left out."""
            self.steps = max(self.steps, order.clock, self.head.step)
            last = self.steps + min(max(0, order.clock - own_step), parts // 2)
            if self._offers_made == offers_before:  # The hub waits only for sites that it has had an offer from.
                last = max(last, self.head.step + 1)
            for step in range(self.head.step + 1, min(last, self.head.step + parts) + 1):
                if Slot(False, step) not in self._offered:
                    self._offer(Slot(False, step))
            return self.head.step >= self.steps - self._delay

        self._obey(stats, offer_and_wait)
        stats.run_steps = self.steps

    def finish(self, stats: Stats) -> None:
        self._set_finishing(True)
        self._obey(stats, lambda order: not self._offered)
        for index in range(self._payloads.parts):
            self._offer(Slot(True, index))
        self._obey(stats, lambda order: not self._offered)
        self._set_finishing(False)
        self._shared.overwrite_own()

    def abandon(self) -> None:
        """Leave the run, with no collective."""
        member, self._member, self.has_joined = self._member, None, False
        self._offered, self._versions = {}, [None] * self._payloads.parts
        if member is not None:
            member.close()

    def saved(self) -> dict[str, Any]:
        return {"run": self.run, "entries": self.head.entries, "step": self.head.step, "chain": self.head.chain}

    def resume(self, saved: dict[str, Any]) -> None:
        self.run = saved.get("run")
        self.head = Head(saved.get("entries", 0), saved.get("step", 0), saved.get("chain", ""))

    def _obey(self, stats: Stats, is_done: Callable[[Order], bool]) -> None:
        """Carries out orders. `is_done` is asked whenever there are no more."""
        patience, idle_since, complaints = 0.0, time.monotonic(), 0
        while True:
            with self.link.waits.running() if patience else nullcontext():
                order, payload = self._next_order(patience, time.monotonic() - idle_since)
            for kind, size in order.sent.items():
                stats.bytes_by_kind[kind] = stats.bytes_by_kind.get(kind, 0.0) + size
            if order.failure is not None:
                self.abandon()
                raise (LostPeer if order.kind == "give up" else LowRankError)(order.failure)
            if order.kind != "none":
                self._carry_out(order, payload, stats)
                patience, idle_since, complaints = 0.0, time.monotonic(), 0
                continue
            self.run = order.run
            if is_done(order):
                return
            patience = 2 * timing.POLL
            if (waited := time.monotonic() - idle_since) > timing.COMPLAINT * 2**complaints:
                complaints += 1
                self._warn(f"this site has been waiting for {waited:.0f} s, for {order.waiting_for}.")

    def _next_order(self, patience: float, waited: float) -> tuple[Order, Payload]:
        order: Order | None = None
        payload: Payload = b""
        if self._member is not None:
            order, payload, notes = self._member.wait_for(next_order(self._member, patience))
            for note in notes:
                warnings.warn(note, stacklevel=1)
            if waited > timing.GIVING_UP:
                failure = f"This site has waited for {waited:.0f} s, for {order.waiting_for}. Check the network."
                order = order._replace(kind="give up", failure=failure)
        return Order(*gather_json(order)[0]), payload

    def _carry_out(self, order: Order, payload: Payload, stats: Stats) -> None:
        if order.kind == "land":
            self.run = order.run
            self._land_entry(Entry.read(order.header, payload), stats)
            return
        self._shared.wait_for_copies()
        runs = carrier.state_runs(self._shared, self._layout)
        if order.kind == "give":
            state = State(self.head, carrier.collect(runs, self._payloads.state_bytes, self._layout))
            self._on_desk(lambda desk: setattr(desk, "state_to_give", state if desk.state_is_wanted else None))
            return
        carrier.deal(payload, runs, self._layout)
        self._shared.overwrite_own()
        self.run, self.head, self._offered = order.run, Head(*order.header["head"]), {}
        self._tokens, self._versions = [0.0] * self._payloads.parts, [None] * self._payloads.parts
        self._since = [self.head.entries] * self._payloads.parts
        self._on_desk(lambda desk: desk.offers.clear())
        stats.repairs += 1

    def _offer(self, slot: Slot) -> None:
        (part, turn), index = self._payloads.part(slot), self._payloads.part_index(slot)
        norm, limit, fingerprint = torch.stack(self._measure(index, part)).tolist()
        self.limits.sync_ended(index, limit)  # For as long as it is not known whether the offer counts.
        packed = packings(part, turn, self._layout)
        encoded = {
            bits: levels.encode(packing.pack(self._shared.delta).view(-1, levels.BLOCK), bits)
            for bits, packing in packed.items()
        }
        payload = carrier.collect(carrier.sync_runs(encoded, packed), self._payloads.size(slot), self._layout)
        self._offers_made += 1
        name, tokens = f"{self._name}/{self._offers_made}", self._tokens[index]
        self._offered[slot] = name, tokens, norm, encoded
        delta, shared = (tokens, self._since[index], norm, limit), (self._versions[index], int(fingerprint))
        offer = Offer(name, self._name, slot, *delta, *shared, self.steps, payload)
        self._on_desk(lambda desk: desk.offers.update({name: offer}))

    def _land_entry(self, entry: Entry, stats: Stats) -> None:
        verdict, layout, self.head = entry.verdict, self._layout, entry.head
        (part, turn), index = self._payloads.part(verdict.slot), self._payloads.part_index(verdict.slot)
        name, tokens, norm, own = self._offered.get(verdict.slot, ("", 0.0, 0.0, {}))
        if name in (*verdict.accepted, *verdict.outliers) or not verdict.slot.is_last:
            self._offered.pop(verdict.slot, None)
        self._versions[index] = entry.head.entries
        stats.sites, stats.rejected_syncs = len(verdict.accepted), stats.rejected_syncs + bool(verdict.outliers)
        if verdict.accepted:
            packed, arrived = packings(part, turn, layout), []
            shapes = {bits: (e.share.length // levels.BLOCK, levels.block_bytes(bits)) for bits, e in packed.items()}
            encoded = {
                bits: torch.empty(shape, dtype=torch.uint8, device=layout.device) for bits, shape in shapes.items()
            }
            carrier.deal(entry.payload, carrier.sync_runs(encoded, packed), layout)
            for bits, packing in packed.items():
                mean = levels.decode(encoded[bits], bits, layout.dtype).view(-1)
                is_in = name in verdict.accepted
                sent = levels.decode(own[bits], bits, layout.dtype).view(-1) if is_in else torch.zeros_like(mean)
                arrived += packing.unpack(mean, sent)
            self._shared.step(part, arrived, plain=verdict.slot.is_last)
        if name in verdict.accepted:
            self._tokens[index] -= tokens
            self._since[index] = entry.head.entries
            self.limits.sync_ended(index, norm)
        if name in verdict.outliers:
            self._drop_outlier(index, f"the site {self._settings.site!r}")

    def _set_finishing(self, is_finishing: bool) -> None:
        self._on_desk(lambda desk: setattr(desk, "is_finishing", is_finishing))

    def _on_desk(self, change: Callable[[Any], None]) -> None:
        if (member := self._member) is not None:
            member.call(lambda: change(member.desk))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _facts(plan: SyncPlan, settings: Settings, layout: Layout, shared: SharedWeights) -> dict[str, Any]:
    shapes = [[shard.name, shard.info.shape, shard.info.embedding] for shard in shared.weights]
    numel = sum(shard.info.numel for shard in shared.weights)
    model = f"{numel:,} trained parameters, with names and shapes {_digest(shapes)[:8]}"
    facts = {
        "the protocol's version": PROTOCOL,
        "the model": model,
        "the dtype of the shared weights": str(layout.dtype),
    }
    facts |= {f"the setting {key!r}": getattr(settings, key) for key in AGREED_SETTINGS}
    facts |= {"the setting 'dense'": sorted(settings.dense), "the setting 'wire_bits'": plan.bits}
    return facts | {"the bytes of a step, from 'compression' and the dtype": plan.fixed_bytes}
