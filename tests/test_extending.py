"""A toy rule, codec and link, added as docs/internals/code.md says, with no other change."""

from concurrent.futures import Future

import pytest
import torch
import torch.distributed as dist

import fsdp_lowrank
from lowrank_core.choices import register
from lowrank_core.codecs.codec import BLOCK, Codec
from lowrank_core.links.link import Link
from lowrank_core.links.message import Reply
from lowrank_core.rules.rule import Rule
from lowrank_tools.training.probe import Probe
from lowrank_tools.training.whole_state import replicas_agree
from tests.scripts import gathered, mine


class Signum(Rule):
    moments = ("velocity",)
    options = {"friction": 0.5}  # noqa: RUF012

    def direction(self, gradient, moments, step, group):
        return moments[0].lerp_(gradient, group["friction"]).sign()


class Halves(Codec):
    """Every number takes two bytes, whatever the plan asks for."""

    def encode(self, blocks, bits):
        return blocks.half().view(torch.uint8)

    def decode(self, data, bits, dtype):
        return data.contiguous().view(torch.half).to(dtype)

    def block_bytes(self, bits):
        return 2 * BLOCK


class Deaf(Link):
    """It gathers over the default group at once, and leaves out the last node's numbers."""

    def start(self, message, channel):
        codec, heard = message.codec, range(self.nodes - 1)
        terms = {bits: torch.stack(gathered(blocks))[: len(heard)] for bits, blocks in message.encoded().items()}
        mean = {bits: codec.encode(codec.decode(each, bits, self._dtype).mean(0), bits) for bits, each in terms.items()}
        message.reply = Reply(torch.stack(gathered(message.header)).amax(0), heard, self.node, mean=mean)
        (transfer := Future()).set_result(None)
        return transfer

    def wait(self, transfer=None):
        pass


def train_with_toys(settings):
    register("rule", "signum", Signum)
    register("codec", "halves", Halves)
    register("link", "deaf", Deaf)
    model = Probe()
    groups = [{"params": model.blocks.parameters(), "rule": "signum"}, {"params": [model.head.weight]}]
    optimizer, losses = fsdp_lowrank.wrap(model, groups, lr=0.01, codec="halves", link="deaf", **settings), []
    for step in range(24):
        sign = -1 if dist.get_rank() == 2 else 1  # It would undo another node's work, if it were heard.
        (sign * (loss := model(mine(step)))).backward()
        optimizer.step()
        losses.append(loss.item())
    optimizer.load_state_dict(optimizer.state_dict())
    matrix = model.blocks[0].up.weight
    assert optimizer.state[matrix]["velocity"].any() and optimizer.state[model.head.weight]["exp_avg"].any()
    assert replicas_agree(optimizer.engine)
    plan = optimizer.engine.plan
    assert all(each.core_bytes == 2 * BLOCK for each in plan.matrices.values())
    return losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize(
    "settings", [{"rule": "adam", "rank": 8}, {"local_steps": 2}], ids=["every step", "local steps"]
)
def test_a_toy_rule_codec_and_link_train_under_both_strategies(ranks, settings):
    assert all(ranks(3).run(train_with_toys, settings)[:2])
