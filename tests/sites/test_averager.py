"""What the hub makes of the sites' offers."""

import pytest
import torch

from lowrank_core.codecs import levels
from lowrank_core.planning.selection import Parameter
from lowrank_core.planning.syncs import plan_syncs
from lowrank_core.settings import read_settings
from lowrank_core.sites.averager import Averager
from lowrank_core.sites.channel import Refused
from lowrank_core.sites.log import Entry, Head, Log, Offer, Slot
from lowrank_core.sites.payloads import Payloads, as_tensor

LAST = Slot(True, 0)


class Run:
    """One matrix, with all that has been offered for it and all that has landed."""

    def __init__(self, **settings):
        plan = plan_syncs([Parameter("w", (64, 64))], read_settings({"local_steps": 1} | settings), 4)
        self.payloads, self.log = Payloads(plan, 0), Log(Head(0, 0, ""))
        self.averager = Averager(self.payloads)

    def offer(self, slot, name, delta, tokens=1, since=0, norm=1.0):
        blocks = torch.as_tensor(delta).expand(64, 64)
        encoded = [levels.encode(blocks[run.slice], each.bits).flatten() for each, run in self.payloads.windows(slot)]
        return Offer(name, name, slot, tokens, since, norm, 2.0, None, 0, 1, bytearray(torch.cat(encoded).numpy()))

    def decoded(self, slot, payload):
        values, rest = torch.zeros(64, 64), as_tensor(payload)
        for fragment, run in self.payloads.windows(slot):
            size = run.length * levels.block_bytes(fragment.bits)
            values[run.slice] = levels.decode(rest[:size].view(run.length, -1), fragment.bits, torch.float32)
            rest = rest[size:]
        return values

    def land(self, *offers):
        self.log.append(Entry.after(self.log.held, *self.averager.average(offers[0].slot, offers, self.log.entries)))
        return self.decoded(offers[0].slot, self.log.entries[-1].payload)


def test_the_mean_is_weighted_by_tokens_and_leaves_outliers_out():
    run, slot = Run(wire_bits=32), Slot(False, 1)
    mean = run.land(run.offer(slot, "a", 1.0, 300), run.offer(slot, "b", 5.0, 100), run.offer(slot, "c", 9e9, norm=1e9))
    verdict = run.log.entry(1).verdict
    assert (verdict.accepted, verdict.outliers) == (["a", "b"], ["c"]) and (mean == 2).all()
    with pytest.raises(Refused):
        run.payloads.size(Slot(True, -1))


@pytest.mark.parametrize("deltas", [[(1.0, 1), (1.0, 1)], [(1.0, 300), (5.0, 100)], [(1.0, 1), (2.0, 2), (8.0, 5)]])
@pytest.mark.parametrize("hub_changes", [False, True])
def test_late_offers_to_the_last_average_give_the_mean_that_offers_in_time_do(deltas, hub_changes):
    run, moved = Run(wire_bits=32), 0
    for name, (delta, tokens) in zip("abc", deltas):
        moved += run.land(run.offer(LAST, name, delta, tokens))
        run.averager = Averager(run.payloads) if hub_changes else run.averager
    mean = sum(delta * tokens for delta, tokens in deltas) / sum(tokens for _, tokens in deltas)
    torch.testing.assert_close(moved, torch.full_like(moved, mean))


def test_what_was_learnt_after_a_last_average_lands_in_full():
    run = Run(wire_bits=32)
    run.land(run.offer(LAST, "a", 1.0))
    run.land(run.offer(LAST, "b", 3.0))
    assert (run.land(run.offer(LAST, "a", 7.0, since=1)) == 7).all()


@pytest.mark.parametrize("settings", [{}, {"compression": 50}], ids=["whole", "windows"])
def test_what_is_rounded_off_a_mean_lands_with_a_later_one(settings):
    run, offered, landed, generator = Run(**settings), 0, 0, torch.Generator().manual_seed(0)
    for step in range(1, 41):
        slot = Slot(False, step)
        offers = [run.offer(slot, name, torch.randn(64, 64, generator=generator)) for name in "abc"]
        offered += sum(run.decoded(slot, offer.payload) for offer in offers) / 3
        landed += run.land(*offers)
    for step in range(41, 121):
        landed += run.land(run.offer(Slot(False, step), "a", 0.0))
    assert (landed - offered).norm() < 1e-3 * offered.norm()
