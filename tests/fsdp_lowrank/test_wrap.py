import functools
import os
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.utils import clip_grad_norm_

import fsdp_lowrank
from fsdp_lowrank import LowRankError
from lowrank_tools.training.audit import TOLERANCE, as_for_a_large_model, distance_from_reference, follower_of
from lowrank_tools.training.backends import Setup
from lowrank_tools.training.probe import SETTINGS, Block, Probe, batch
from tests.layouts import cases, probe, train

TORCH = ("fsdp2", "fsdp1", "ddp")


def mine(tokens):
    return tokens.chunk(dist.get_world_size())[dist.get_rank()]


@functools.cache
def hybrid_mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))


def shard(model, **options):
    options.setdefault("mesh", DeviceMesh.from_group(dist.group.WORLD, "cpu"))
    for module in (*model.blocks, model):
        fully_shard(module, **options)
    return model


def follows(model, optimizer, twin, no_sync=nullcontext):
    """The largest relative error of the loss over a few steps of two micro-batches."""
    follower, errors = follower_of(twin, optimizer), []
    for step in range(6):
        first, second = mine(tokens := batch(step, 24)).chunk(2)
        with no_sync():
            (model(first) / 2).backward()
        (loss := model(second) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
        errors.append(abs(2 * loss.item() / follower.model(second).item() - 1))
        follower.follow_batch(tokens)
    return max(errors)


def fsdp1(strategy, original, own_hook):
    model, twin = Probe().requires_grad_(), Probe().requires_grad_()
    model = FullyShardedDataParallel(
        model,
        sharding_strategy=ShardingStrategy[strategy],
        auto_wrap_policy=ModuleWrapPolicy([Block]),
        device_id="cpu",
        device_mesh=hybrid_mesh() if "HYBRID" in strategy else None,
        use_orig_params=original,
    )
    optimizer = fsdp_lowrank.wrap(model, register_hook=not own_hook, **SETTINGS)
    if own_hook:
        model.register_comm_hook(optimizer, fsdp_lowrank.comm_hook)
    return follows(model, optimizer, twin, model.no_sync if original else nullcontext)


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("strategy", ["FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD", "NO_SHARD"])
@pytest.mark.slow
def test_fsdp1_strategies(ranks, strategy, original):
    hybrid = strategy == "HYBRID_SHARD"
    assert max(ranks(4 if hybrid else 3).run(fsdp1, strategy, original, original and not hybrid)) < 1e-4


class NoSync:
    def __init__(self, model):
        self.model = model

    def __enter__(self):
        self.model.set_requires_gradient_sync(False)

    def __exit__(self, *exception):
        self.model.set_requires_gradient_sync(True)


def fsdp2(variant, hybrid):
    options = {"mesh": hybrid_mesh()} if hybrid else {}
    twin = Probe()
    with torch.device("meta" if variant == "meta" else "cpu"):
        model = Probe()
    if variant == "compiled":
        for block in model.blocks:
            block.compile(backend="aot_eager")
    options |= {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if variant == "offload" else {}
    shard(model, reshard_after_forward=variant != "kept", **options)
    if variant == "meta":
        with pytest.raises(LowRankError, match="meta device"):
            fsdp_lowrank.wrap(model)
        model.to_empty(device="cpu")
        set_model_state_dict(model, twin.state_dict(), options=StateDictOptions(full_state_dict=True))
    if variant == "kept":
        with torch.no_grad():
            model(batch(0, 2))
    return follows(model, fsdp_lowrank.wrap(model, **SETTINGS), twin, lambda: NoSync(model))


@pytest.mark.parametrize("hybrid", [False, True], ids=["flat", "hybrid"])
@pytest.mark.parametrize("variant", ["plain", "kept", "meta", "compiled", "offload"])
@pytest.mark.slow
def test_fsdp2_variants(ranks, variant, hybrid):
    assert max(ranks(4 if hybrid else 3).run(fsdp2, variant, hybrid)) < 1e-4


def flat_with_nodes_of_two(holds_back):
    model = shard(Probe())
    with as_for_a_large_model():
        optimizer = fsdp_lowrank.wrap(model, node_size=2, **SETTINGS)
    return follows(model, optimizer, Probe(), (lambda: NoSync(model)) if holds_back else nullcontext)


@pytest.mark.parametrize("holds_back", [False, True], ids=["synced", "no_sync"])
def test_flat_fsdp2_reduces_inside_nodes(ranks, holds_back):
    assert max(ranks(4).run(flat_with_nodes_of_two, holds_back)) < 1e-4


def large_vocabulary(backend):
    return distance_from_reference(Setup(backend, {"node_size": 2, "rule": "adam"}), Probe(128_256, layers=1), steps=3)


@pytest.mark.slow
def test_a_128k_vocabulary(ranks):
    assert ranks(4).run(large_vocabulary, "fsdp2")[0] < TOLERANCE


def large_vocabulary_under_eigen(backend):
    trainee = probe(backend, 2, Probe(128_256, layers=1))
    train(trainee, range(5))
    return trainee.weights()


@pytest.mark.slow
def test_a_128k_vocabulary_under_the_eigen_rule(ranks):
    """Its reference would keep 128k × 128k numbers, so DDP stands in for that."""
    sharded, whole = (ranks(4).run(large_vocabulary_under_eigen, backend)[0] for backend in ("fsdp2", "ddp"))
    torch.testing.assert_close(sharded, whole, atol=2e-4, rtol=0)
    assert (whole["head.weight"] - Probe(128_256, layers=1).head.weight).abs().mean() > 1e-3


def stock_clipping_and_scaling(backend, node_size):
    trainee, twin = probe(backend, node_size), probe(backend, node_size, max_grad_norm=0.1)
    scaler = (ShardedGradScaler if backend == "fsdp1" else torch.amp.GradScaler)("cpu", init_scale=1024.0)
    model, optimizer = trainee.model, trainee.optimizer
    for step in (-1, 0, 1, 2, 3):
        poison = float("inf") if step < 0 and dist.get_rank() == 0 else 1
        scaler.scale(model(mine(batch(abs(step), 24))) * poison).backward()
        scaler.unscale_(optimizer)
        norm = model.clip_grad_norm_(0.1) if backend == "fsdp1" else clip_grad_norm_(model.parameters(), 0.1)
        assert isinstance(norm, DTensor) == (backend == "fsdp2") and f"{norm:.3f}" == f"{norm.item():.3f}"
        assert backend != "fsdp2" or step < 0 or norm.full_tensor() == (2 * norm).item() / 2
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if step >= 0:
            train(twin, [step])
            assert float(norm) == pytest.approx(twin.optimizer.stats.grad_norm, rel=1e-3) and norm > 0.1
    torch.testing.assert_close(trainee.weights(), twin.weights(), atol=1e-4, rtol=0)
    return scaler.get_scale(), optimizer.stats.skipped_steps


@cases("2", "2x2", backends=TORCH)
def test_stock_clip_grad_norm_and_grad_scaler_work(ranks, backend, world, node_size):
    assert set(ranks(world).run(stock_clipping_and_scaling, backend, node_size)) == {(512, 1)}


def after_backward():
    (model := shard(Probe()))(batch(0, 2)).backward()
    fsdp_lowrank.wrap(model)


def before_sharding():
    fsdp_lowrank.wrap(model := Probe())
    shard(model)(batch(0, 2))


def other_settings():
    fsdp_lowrank.wrap(shard(Probe()), lr=0.1 * (1 + dist.get_rank()))


def pipeline_stages():
    fsdp_lowrank.wrap(Probe(layers=1 + dist.get_rank() // 2))


def sharded_stages():
    fsdp_lowrank.wrap(shard(Probe(), mesh=hybrid_mesh()["shard"]))


def tensor_parallel_alone():
    model, mesh = Probe(width=36), hybrid_mesh()
    parallelize_module(model.blocks[0], mesh["shard"], {"up": ColwiseParallel()})
    fsdp_lowrank.wrap(model)


def unequal_nodes():
    with mock.patch.dict(os.environ, GROUP_RANK=str(int(dist.get_rank() == 3))):
        fsdp_lowrank.wrap(Probe())


def message_of(misuse):
    with pytest.raises(LowRankError) as caught:
        misuse()
    return str(caught.value)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (after_backward, "before the first backward"),
        (before_sharding, "Call wrap last"),
        (other_settings, "Ranks disagree on the setting 'lr'"),
        (pipeline_stages, "unless they are stages of a pipeline"),
        (sharded_stages, "Pipeline parallelism needs"),
        (tensor_parallel_alone, "call fully_shard too"),
        (unequal_nodes, "[3, 1] ranks"),
    ],
)
def test_misuse_is_refused_on_every_rank(ranks, misuse, message):
    assert all(message in text for text in ranks(4).run(message_of, misuse))


def warnings_of(backend, node_size):
    with (
        warnings.catch_warnings(record=True) as caught,
        mock.patch.dict(os.environ, GROUP_RANK=str(dist.get_rank() // 2)),
    ):
        warnings.simplefilter("always")
        probe(backend, node_size)
    return [str(warning.message) for warning in caught if "slow link" in str(warning.message)]


@pytest.mark.parametrize(("backend", "fix"), [("fsdp2", "2-D mesh"), ("fsdp1", "HYBRID_SHARD"), ("zero3", "node_size")])
def test_full_sharding_across_nodes_gets_one_warning(ranks, backend, fix):
    (warning,), *others = ranks(4).run(warnings_of, backend, 1)
    assert fix in warning and not any(others)
    assert not any(ranks(4).run(warnings_of, backend, 2))


def test_enable_takes_over_a_plain_loop_and_its_resume():
    def run(steps, saved=None):
        with fsdp_lowrank.enable(rank=4):
            model = Probe()
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            for holder, state in zip((model, optimizer, scheduler), saved or ()):
                holder.load_state_dict(state)
            for step in steps:
                model(batch(step, 4)).backward()
                optimizer.step()
                scheduler.step()
            assert optimizer.stats.steps == steps.stop and optimizer.param_groups[0]["lr"] == 0.01 / 2**steps.stop
            return model.state_dict(), optimizer.state_dict(), scheduler.state_dict()

    torch.testing.assert_close(run(range(2, 4), run(range(2)))[0], run(range(4))[0], atol=0, rtol=0)


def test_after_the_block_of_enable_adamw_trains_as_itself():
    with fsdp_lowrank.enable():
        pass
    model = nn.Linear(40, 40)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(40)).sum().backward()
    optimizer.step()
    assert type(optimizer) is torch.optim.AdamW and optimizer.state[model.weight]["exp_avg"].any()
