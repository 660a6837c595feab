"""Local steps on every back end: the maths, the shared weights, faults, and time."""

import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
from torch.nn.parallel import DistributedDataParallel

import fsdp_lowrank
from lowrank_core import LowRankError
from lowrank_core.comm.agreement import gather_json
from lowrank_core.strategies.local_steps.strategy import REGULAR_DROPS
from lowrank_tools.training.probe import Probe, batch, train_step
from tests.layouts import DISTINCT, cases, identical, train
from tests.scripts import Script, mine, on

from .common import ADAM, LOCAL, distance, is_same_everywhere, local, own, shared, simulate


def follow_the_simulation(backend, node_size):
    errors = []
    for rule, bits in (("adam", 4), ("muon", 20)):  # Windows, and whole deltas.
        trainee = local(backend, node_size, rule=rule, wire_bits=32, compression=32 / bits, accumulation=2)
        train(trainee, range(8))
        nodes = dist.get_world_size() // node_size
        expected = simulate(8, nodes, rule, bits, 32, ends=False)
        errors += [distance(shared(trainee), expected[0]), distance(own(trainee), expected[1])]
        assert is_same_everywhere(shared(trainee))
        assert is_same_everywhere(own(trainee)) == (nodes == 1)
        trainee.optimizer.synchronize()
        errors.append(distance(own(trainee), simulate(8, nodes, rule, bits, 32, ends=True)[0]))
        assert is_same_everywhere(own(trainee))
        trainee.close()
    return max(errors)


@cases("2", "2x2")
def test_it_follows_the_plain_simulation(ranks, backend, world, node_size):
    assert max(ranks(world).run(follow_the_simulation, backend, node_size)) < 5e-3


def follow_with_rounding(node_size):
    trainee = local("ddp", node_size, Probe().double(), compression=64 / 0.5)
    train(trainee, range(12))
    trainee.optimizer.synchronize()
    expected, _ = simulate(12, dist.get_world_size() // node_size, "adam", 0.5, None, ends=True)
    return distance(own(trainee), expected)


@pytest.mark.parametrize(("world", "node_size"), [(3, 1), (4, 2)])
@pytest.mark.slow
def test_the_rounded_wire_is_the_simulations_however_a_node_is_sharded(ranks, world, node_size):
    assert max(ranks(world).run(follow_with_rounding, node_size)) < 1e-5


def evaluate_between_steps(backend, node_size, dtype):
    def run(evaluates):
        trainee, losses, seen = local(backend, node_size, dtype=dtype, offload=evaluates, compression=20), [], []
        for step in range(12):
            losses += train(trainee, [step])
            if evaluates and step % 4 == 3:
                with torch.no_grad():
                    at_home = float(trainee(batch(99, 8)))
                    with trainee.optimizer.shared_weights():
                        seen.append((at_home, float(trainee(batch(99, 8)))))
        weights = own(trainee)
        trainee.close()
        return losses, weights, seen

    (losses, weights, _), (again, same_weights, seen) = run(False), run(True)
    assert losses == again and identical(weights, same_weights)
    assert losses[-1] < losses[0] - 0.5
    return seen


@pytest.mark.slow
@cases("2x2", backends=DISTINCT)
def test_shared_weights_give_all_nodes_one_loss_and_leave_the_run_as_it_was(ranks, backend, world, node_size):
    first, *_, last = ranks(world).run(evaluate_between_steps, backend, node_size, "bf16")
    assert [loss for _, loss in first] == [loss for _, loss in last]
    assert all(here[0] != there[0] for here, there in zip(first, last))


def go_wild(backend, node_size, poison):
    trainee = local(backend, node_size)
    train(trainee, range(6))
    if dist.get_rank() == dist.get_world_size() - 1:
        for shard in trainee.optimizer.engine.shards:
            shard.weight()[:2] = poison
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        losses = train(trainee, range(6, 18))
    weights, stats = shared(trainee), trainee.optimizer.stats
    assert is_same_everywhere(weights) and max(weight.abs().max() for weight in weights.values()) < 2
    assert stats.rejected_syncs > 0 and stats.repairs == 0 and losses[-1] < 4
    trainee.close()
    return any("unharmed" in str(each.message) for each in caught)


@pytest.mark.slow
@pytest.mark.parametrize("poison", [float("nan"), 1e4])
@cases("3", "2x2", backends=["zero2", "fsdp2"])
def test_one_nodes_wild_weights_never_reach_the_shared_ones(ranks, backend, world, node_size, poison):
    warned = ranks(world).run(go_wild, backend, node_size, poison)
    assert warned == [rank == world - node_size for rank in range(world)]


def go_wild_at_the_end():
    trainee = local("ddp")
    train(trainee, range(7))
    before = shared(trainee)
    if dist.get_rank() == 1:
        trainee.optimizer.engine.shards[-1].weight().fill_(float("inf"))
    trainee.optimizer.synchronize()
    after = own(trainee)
    assert is_same_everywhere(after) and all(weight.isfinite().all() for weight in after.values())
    assert not any(torch.equal(before[name], after[name]) for name in after)


def test_nor_do_they_in_the_last_average(ranks):
    ranks(2).run(go_wild_at_the_end)


def skip_on_one_node(backend, node_size):
    trainee, is_last = local(backend, node_size), dist.get_rank() == dist.get_world_size() - 1
    for step in range(8):
        train_step(trainee, batch(step, 24), float("inf") if is_last and step in (0, 3) else 1.0)
    assert is_same_everywhere(shared(trainee))
    stats = trainee.optimizer.stats
    trainee.close()
    return stats.skipped_steps, stats.rejected_syncs


@pytest.mark.slow
@cases("2x2", backends=["zero3", "fsdp2"])
def test_a_step_is_skipped_by_its_node_alone(ranks, backend, world, node_size):
    assert ranks(world).run(skip_on_one_node, backend, node_size) == [(0, 0), (0, 0), (2, 0), (2, 0)]


def overflow_on_one_node():
    with mock.patch.object(CPU_Accelerator, "is_fp16_supported", lambda self: True):
        trainee = local("zero2", dtype="fp16", config={"fp16": {"initial_scale_power": 6, "hysteresis": 1}})
    losses = [train_step(trainee, batch(step, 24), 1e6 if dist.get_rank() and step == 3 else 1) for step in range(12)]
    assert is_same_everywhere(shared(trainee)) and losses[-1] < losses[0] - 0.5
    return trainee.optimizer.loss_scaler.cur_scale


@pytest.mark.slow
def test_in_fp16_each_node_has_its_own_loss_scale(ranks):
    assert ranks(2).run(overflow_on_one_node) == [64, 32]


def step_with_no_data():
    trainee = local("ddp")
    for step in range(8):
        if dist.get_rank() == 1 and step > 2:
            with pytest.warns(UserWarning, match="no gradient"):
                trainee.step()
        else:
            train(trainee, [step])
    assert is_same_everywhere(shared(trainee)) and trainee.optimizer.stats.rejected_syncs == 0


def test_a_node_that_has_run_out_of_data_keeps_syncing(ranks):
    ranks(2).run(step_with_no_data)


def run_ahead(backend, node_size, folder):
    """The second node does not move until the first has taken as many steps as a sync may travel for."""
    trainee, flag = local(backend, node_size, local_steps=5, sync_delay=4, check_every=1), folder / "ahead"
    train(trainee, range(3))
    deadline = time.monotonic() + 30
    while dist.get_rank() >= node_size and not flag.exists():
        assert time.monotonic() < deadline, "The first node is waiting for the second."
        time.sleep(0.01)
    train(trainee, range(3, 7))
    shared(trainee)
    flag.touch()
    trainee.close()


@pytest.mark.slow
@cases("2x2", backends=DISTINCT)
def test_no_step_waits_for_another_node_while_its_sync_travels(ranks, backend, world, node_size, tmp_path):
    ranks(world).run(run_ahead, backend, node_size, tmp_path)


def load_weights_during_the_run(differ):
    model, other = Probe(), Probe(seed=1 + differ * dist.get_rank())
    trainee = local("ddp", model=model)
    train(trainee, range(5))
    model.load_state_dict(other.state_dict())
    trainee.optimizer.param_groups[0]["lr"] = 0.0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        train(trainee, range(5, 12))
    expected = Probe(seed=1).state_dict()
    assert all(torch.equal(weight.float(), expected[name]) for name, weight in shared(trainee).items())
    return trainee.optimizer.stats.repairs


@pytest.mark.parametrize("differ", [False, True])
def test_loaded_weights_become_the_shared_ones_and_the_first_nodes_win(ranks, differ):
    assert ranks(2).run(load_weights_during_the_run, differ) == [differ, differ]


def unfreeze_and_let_go(kind):
    script = Script(kind)
    late = script.module.blocks[0].up.weight.requires_grad_(False)
    script.with_lowrank([{"params": list(script.module.parameters())}], rank=None, refresh_every=None, local_steps=3)
    script.train(range(4))
    before = script.weights()["blocks.0.up.weight"]
    if kind.startswith("zero") and late not in set(script.optimizer.param_groups[0]["params"]):
        script.optimizer.add_param_group({"params": [late]})
    late.requires_grad_(True)
    script.train(range(4, 9))
    assert not is_same_everywhere(script.weights())
    script.model.destroy() if kind.startswith("zero") else script.optimizer.detach()
    weights = script.weights()
    assert is_same_everywhere(weights) and not torch.equal(weights["blocks.0.up.weight"], before)


@on("ddp", "hybrid", "zero2", quick=())
def test_parameters_may_change_and_a_model_that_is_handed_back_is_the_same_on_all_nodes(ranks, kind):
    ranks(4).run(unfreeze_and_let_go, kind)


def refusals():
    with pytest.raises(LowRankError, match=r"mesh of \(nodes, ranks_per_node\)"):
        fsdp_lowrank.wrap(Script("flat").model, local_steps=3)
    model = Probe()
    optimizer = fsdp_lowrank.wrap(model, **ADAM, **LOCAL)
    model(mine(0)).backward()
    optimizer.step()
    with pytest.raises(LowRankError, match="inside shared_weights"), optimizer.shared_weights():
        model(mine(1)).backward()
        optimizer.step()
    model(mine(1)).backward()
    optimizer.step()
    assert gather_json(optimizer.stats.steps) == [2, 2]


def test_sharding_across_nodes_and_a_step_on_the_shared_weights_are_refused(ranks):
    ranks(2).run(refusals)


def with_an_idle_block(way, folder):
    """Nobody uses block 1 from step 5 on. From step 14 the second node does, and from step 22 both."""

    def begin():
        model = DistributedDataParallel(Probe())
        if way == "wrap":
            return model, fsdp_lowrank.wrap(model, node_size=2, **ADAM, **LOCAL)
        return model, torch.optim.AdamW(model.parameters(), **ADAM)

    def go(model, optimizer, steps):
        for step in steps:
            model(mine(step)).backward()
            if 5 <= step < 14 or (14 <= step < 22 and dist.get_rank() < 2):
                model.module.blocks[1].zero_grad()
            optimizer.step()
            optimizer.zero_grad()
        return model.module.blocks[1].up.weight.detach().clone()

    with fsdp_lowrank.enable(node_size=2, **LOCAL):
        straight, resumed = begin(), begin()
        go(*resumed, [0])
        assert torch.equal(before := go(*straight, range(5)), go(*straight, range(5, 12)))
        fsdp_lowrank.save_checkpoint(folder, straight[1])
        fsdp_lowrank.load_checkpoint(folder, resumed[1])
        weights = [[go(*each, steps) for steps in (range(12, 22), range(22, 26))] for each in (straight, resumed)]
    assert identical(*weights) and not torch.equal(weights[0][0], before)
    assert straight[1].stats.rejected_syncs == straight[1].stats.repairs == 0


@pytest.mark.parametrize("way", ["wrap", pytest.param("enable", marks=pytest.mark.slow)])
def test_a_parameter_that_no_node_uses_stays_as_it_is_and_follows_once_one_does(ranks, tmp_path, way):
    ranks(4).run(with_an_idle_block, way, tmp_path)


def test_with_adamws_usual_betas_the_outer_step_adds_nothing_to_a_lone_nodes_steps():
    def trained(make):
        optimizer = make(model := Probe())
        for step in range(12):
            model(batch(step, 8)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return dict(model.named_parameters())

    ours = trained(lambda model: fsdp_lowrank.wrap(model, local_steps=3, **ADAM))
    torch.testing.assert_close(
        ours, trained(lambda model: torch.optim.AdamW(model.parameters(), **ADAM)), atol=1e-4, rtol=0
    )


def dropping_between_forward_and_backward():
    """As a GAN's discriminator does, with the gradients that the generator's pass has left."""
    trainee = local("ddp")
    for step in range(20):
        trainee.model(mine(99)).backward()
        loss = trainee.model(mine(step))
        trainee.optimizer.zero_grad()
        loss.backward()
        trainee.step()
    assert is_same_everywhere(shared(trainee))
    return trainee.optimizer.stats.steps, trainee.optimizer.engine.strategy.common_steps


def test_a_loop_that_always_drops_a_pass_soon_has_one_sync_a_step(ranks):
    assert ranks(2).run(dropping_between_forward_and_backward) == [(20, 20 + REGULAR_DROPS)] * 2
