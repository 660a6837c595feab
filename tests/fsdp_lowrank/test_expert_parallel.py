"""Expert parallelism inside a node, under FSDP2."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm

import fsdp_lowrank
from lowrank_core import LowRankError
from tests.backends.test_checkpoints import load_distributed, save_distributed
from tests.scripts import Script, mesh

EXPERTS, WIDTH, HIDDEN, VOCABULARY = 4, 36, 40, 102
LOCAL = {"rank": None, "refresh_every": None, "local_steps": 3, "compression": 8}
SETTINGS = {"eigen": {"rule": "eigen", "rank": 11}, "adam": {"rule": "adam"}, "local steps": LOCAL}


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(0.2 * torch.randn(EXPERTS, WIDTH, HIDDEN))
        self.down = nn.Parameter(0.2 * torch.randn(EXPERTS, HIDDEN, WIDTH))
        self.mesh = None

    def forward(self, hidden, gates):
        if self.mesh is None:
            return ((hidden @ self.up).tanh() @ self.down * gates.T[..., None]).sum(0)
        hidden, gates = (
            DTensor.from_local(each, self.mesh, [Shard(0)]).full_tensor(grad_placements=[Partial()])
            for each in (hidden, gates)
        )
        own_gates = gates.T.chunk(self.mesh.size())[self.mesh.get_local_rank()]
        terms = ((hidden @ self.up.to_local()).tanh() @ self.down.to_local() * own_gates[..., None]).sum(0)
        whole = DTensor.from_local(terms, self.mesh, [Partial()], grad_placements=[Replicate()])
        return whole.redistribute(placements=[Shard(0)]).to_local()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.router, self.experts = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, EXPERTS), Experts()

    def forward(self, hidden):
        return hidden + self.shared(hidden).tanh() + self.experts(hidden, self.router(hidden).softmax(-1))


class Mixture(nn.Module):
    loss_weight = 1.0

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.blocks = nn.Embedding(VOCABULARY, WIDTH), nn.Sequential(Block(), Block())
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        logits = self.head(self.norm(self.blocks(self.embedding(tokens[:, :-1].flatten()))))
        return self.loss_weight * nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())


@functools.cache
def sparse_mesh(nodes, degree):
    shape = nodes, dist.get_world_size() // nodes // degree, degree
    return init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard", "ep"))


def sharded(nodes, degree, dimension=0, seed=0, copies_of_experts=None):
    """FSDP cuts each rank's experts further, along `dimension`."""
    script = Script("experts", Mixture(seed))
    dense = mesh(nodes, dist.get_world_size() // nodes)
    for block in script.module.blocks:
        experts, its_mesh = block.experts, dense
        if degree > 1:
            sparse = sparse_mesh(copies_of_experts or nodes, degree)
            experts.mesh, its_mesh = sparse["ep"], sparse["replicate", "shard"]
            for name, param in list(experts.named_parameters()):
                setattr(experts, name, nn.Parameter(distribute_tensor(param.detach(), experts.mesh, [Shard(0)])))
        fully_shard(experts, mesh=its_mesh, shard_placement_fn=lambda param: Shard(dimension))
        fully_shard(block, mesh=dense)
    fully_shard([script.module.norm, script.module.head], mesh=dense)
    fully_shard(script.module, mesh=dense)
    # As in torchtitan, gradients are only added, since an expert has seen the tokens of its whole group.
    script.module.loss_weight = 1 / dist.get_world_size()
    for module in (each for each in script.module.modules() if isinstance(each, FSDPModule)):
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
    return script


def plain(nodes, settings):
    return Script("ddp", Mixture()).with_lowrank(node_size=dist.get_world_size() // nodes, **settings)


def clip_by_hand(params, max_norm):
    norms = [get_total_norm([param.grad]).full_tensor() for param in params]
    clip_grads_with_norm_(params, max_norm, norm := torch.stack(norms).norm(), foreach=False)
    return norm


def with_and_without(nodes, degree, dimension, settings):
    parallel, other = sharded(nodes, degree, dimension).with_lowrank(node_size=None, **settings), plain(nodes, settings)
    for step in range(7):
        norms = []
        for script, clip in ((parallel, clip_by_hand if step % 2 else clip_grad_norm_), (other, clip_grad_norm_)):
            script.backward(step)
            norms.append(float(clip(list(script.module.parameters()), 0.5)))
            script.step()
        assert norms[0] == pytest.approx(norms[1], rel=1e-3) and norms[0] > 0.5
    for script in (parallel, other):
        script.optimizer.synchronize()
    torch.testing.assert_close(parallel.weights(), other.weights(), atol=2e-4, rtol=0)
    assert parallel.optimizer.engine.layout.tensor_parallel == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nodes", "degree", "dimension", "settings"),
    [*((2, 2, 0, name) for name in SETTINGS), (1, 2, 0, "adam"), (1, 2, 1, "eigen"), (2, 1, 1, "eigen")],
)
def test_it_gives_the_norms_and_weights_of_the_run_without_it(ranks, nodes, degree, dimension, settings):
    """The last case has FSDP alone cut the experts by columns."""
    ranks(4).run(with_and_without, nodes, degree, dimension, SETTINGS[settings])


def resumed(folder):
    def start(degree, seed):
        return sharded(2, degree, seed=seed).with_lowrank(node_size=None, **SETTINGS["eigen"])

    first, same, other = start(2, 0), start(2, 1), start(1, 1)
    first.train(range(3))
    fsdp_lowrank.save_checkpoint(folder / "own", first.optimizer)
    save_distributed(first, folder / "distributed")
    fsdp_lowrank.load_checkpoint(folder / "own", same.optimizer)
    load_distributed(other, folder / "distributed")
    for script in (first, same, other):
        script.train(range(3, 6))
    torch.testing.assert_close(same.weights(), first.weights(), atol=0, rtol=0)
    torch.testing.assert_close(other.weights(), first.weights(), atol=2e-4, rtol=0)


@pytest.mark.slow
def test_it_resumes_exactly_and_with_another_degree(ranks, tmp_path):
    ranks(4).run(resumed, tmp_path)


def across_the_link():
    with pytest.raises(LowRankError, match=r"blocks.0.experts.up lies on the ranks \[0, 1, 2, 3\].*inside each node"):
        fsdp_lowrank.wrap(sharded(2, 4, copies_of_experts=1).module)
    two_machines = mock.patch.dict("os.environ", GROUP_RANK=str(dist.get_rank() // 2))
    with two_machines, pytest.raises(LowRankError, match=r"spread over 2 machines.*inside each node"):
        fsdp_lowrank.wrap(sharded(1, 4).module)
    model = Mixture()
    experts = model.blocks[0].experts
    experts.up = nn.Parameter(distribute_tensor(experts.up.detach(), sparse_mesh(1, 4)["ep"], [Shard(0)]))
    with pytest.raises(LowRankError, match=r"FSDP ignores it.*inside each node"):
        fsdp_lowrank.wrap(fully_shard(model, mesh=mesh(2, 2), ignored_params={experts.up}))


@pytest.mark.slow
def test_experts_across_the_slow_link_are_refused_with_the_layout_to_use(ranks):
    ranks(4).run(across_the_link)
