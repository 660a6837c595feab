"""Seeded, ordinary scripts on two nodes of two ranks, beside an oracle that runs them with stock AdamW in one process.

The oracle edits each rank's or each node's gradient, whichever the back end shows, and then averages.
"""

import copy
import random
import warnings
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fsdp_lowrank
from benchmarks.harness.panel.threaded_nodes import ThreadedNodes
from lowrank_tools.training.audit import TOLERANCE, as_for_a_large_model
from lowrank_tools.training.backends import Setup, prepare
from lowrank_tools.training.cores_audit import Follower
from lowrank_tools.training.whole_state import replicas_agree, whole_weights
from tests.scripts import mesh

STEPS, WIDTH, RANKS = 12, 34, 4
ADAM = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1, "betas": (0.8, 0.95)}
RULES = {
    "dense": {"dense": ["*"]},
    "adam": {"rule": "adam", "rank": 5, "refresh_every": 3, "max_grad_norm": 0.8},
    "eigen": {"rule": "eigen", "rank": 5, "refresh_every": 3, "max_grad_norm": 0.8},
}
SHOWS_OWN = ("ddp", "zero0", "zero1")


class Net(nn.Module):
    def __init__(self, has_buffer):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(37, WIDTH), nn.Linear(WIDTH, 37)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.has_buffer = has_buffer
        self.register_buffer("level", torch.zeros(WIDTH))
        self.register_buffer("passes", torch.zeros((), dtype=torch.int64))

    def forward(self, seed, unused=()):
        tokens = torch.randint(37, (6,), generator=torch.Generator().manual_seed(seed))
        hidden = self.embedding(tokens) - self.level
        if self.has_buffer:
            self.level = self.level.lerp(hidden.detach().mean(0), 0.3)
            self.passes += 1 + seed % 3
        for index, block in enumerate(self.blocks):
            hidden = hidden if index in unused else hidden + block(hidden).tanh()
        return nn.functional.cross_entropy(self.head(hidden), (3 * tokens + 1) % 37)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def clip_by_hand(gradients, node):
    norm = sum(float(whole(gradient.square().sum())) for gradient in gradients.values()) ** 0.5
    torch._foreach_mul_(list(gradients.values()), min(1.0, 0.7 / norm))


EDITS = {
    "scale": lambda gradients, node: [gradient.mul_(0.3) for gradient in gradients.values()],
    "scale through .data": lambda gradients, node: [gradient.data.div_(1 + node) for gradient in gradients.values()],
    "reverse the head": lambda gradients, node: gradients["head.weight"].neg_(),
    "zero the head on one node": lambda gradients, node: node and gradients["head.weight"].zero_(),
    "mask": lambda gradients, node: [gradient.mul_(gradient > -0.004) for gradient in gradients.values()],
    "clamp": lambda gradients, node: [gradient.clamp_(-0.01, 0.01) for gradient in gradients.values()],
    "replace": lambda gradients, node: gradients.update({"head.weight": gradients["head.weight"].tanh() * 2}),
    "clip by hand": clip_by_hand,
    "scale and scale back": lambda gradients, node: [gradient.mul_(4).div_(4) for gradient in gradients.values()],
}


@dataclass
class Step:
    passes: int
    unused: list
    """For each rank."""
    edits: list
    clip: float | None
    edits_after_clip: list
    frozen: list
    event: str | None


def draw(seed, kind, is_dense):
    """Runs of like steps let the engine learn the loop, so that an edit meets gradients that have left already."""
    chance, steps, is_torch = random.Random(seed), [], not kind.startswith("zero")
    passes, usual_clip = chance.choice([1, 1, 2]), chance.choice([None, 0.8]) if is_torch and is_dense else None
    frozen = []
    for index in range(STEPS):
        is_odd = index > 2 and chance.random() < 0.4
        some = chance.sample(range(4), chance.randrange(3)) if is_odd else []
        unused = [some if kind not in (*SHOWS_OWN, "zero2") or chance.random() < 0.7 else [] for _ in range(RANKS)]
        edits = [chance.sample(sorted(EDITS), chance.randrange(3)) if is_odd else [] for _ in range(2)]
        events = ["one node skips"] * (kind not in ("zero2", "zero3"))
        events += ["clear", "zero", "save", "roll back", "freeze"] * is_dense
        event = chance.choice(events) if events and index > 1 and chance.random() < 0.45 else None
        frozen = chance.sample(range(4), chance.randrange(2)) if event == "freeze" else frozen
        its_passes = chance.choice([passes, passes + 1]) if is_odd and is_torch else passes
        after = edits[1] if usual_clip else []
        steps.append(Step(its_passes, unused, edits[0], usual_clip, after, frozen, event))
    return steps


def groups_of(model):
    matrices = [param for param in model.parameters() if len(getattr(param, "ds_shape", param.shape)) > 1]
    vectors = [param for param in model.parameters() if param not in set(matrices)]
    return [{"params": matrices}, {"params": vectors, "weight_decay": 0.0, "lr": 0.02}]


def add_hooks(optimizer, calls):
    def set_rate(optimizer, args, kwargs):
        calls.append(len(calls))
        optimizer.param_groups[0]["lr"] = 0.01 / (1 + len(calls) % 3)

    optimizer.register_step_pre_hook(set_rate)
    return set_rate


def change_state(event, model, optimizer, step):
    for index, block in enumerate(model.blocks):
        block.requires_grad_(index not in step.frozen)
    trained = [param for param in model.parameters() if param.requires_grad]
    for param in trained if event == "clear" else ():
        optimizer.state.pop(param, None)
    for param in trained if event == "zero" else ():
        for value in optimizer.state[param].values():
            value.zero_()


class Oracle:
    def __init__(self, kind):
        self.kind, self.model, self.calls = kind, Net(kind == "ddp"), []
        self.optimizer = torch.optim.AdamW(groups_of(self.model), **ADAM)
        add_hooks(self.optimizer, self.calls)

    def gradients(self, index, step):
        """Sets `.grad` to the mean of the edited gradients, and returns what clipping has multiplied it by."""
        by_rank, buffers = [], []
        for rank in range(RANKS):
            model = copy.deepcopy(self.model)
            for micro in range(step.passes):
                (model(100 * index + 10 * micro + rank, step.unused[rank]) / step.passes).backward()
            by_rank.append({name: p.grad for name, p in model.named_parameters() if p.grad is not None})
            buffers.append(dict(model.named_buffers()))
        self.model.load_state_dict(buffers[0], strict=False)
        shown = by_rank if self.kind in SHOWS_OWN else [mean(by_rank[:2]), mean(by_rank[2:])]

        def edit(names):
            for place, gradients in enumerate(shown):
                for name in names:
                    EDITS[name](gradients, place * 2 // len(shown))

        edit(step.edits)
        if step.clip:
            norm = nn.utils.get_total_norm(list(mean(shown).values()))
            torch._foreach_mul_([g for each in shown for g in each.values()], min(1.0, step.clip / (norm + 1e-6)))
            edit(step.edits_after_clip)
        if step.event == "one node skips":
            shown[len(shown) // 2 :] = [{}] * (len(shown) // 2)
        means, self.by_node = mean(shown), [mean(shown[: len(shown) // 2]), mean(shown[len(shown) // 2 :])]
        for name, param in self.model.named_parameters():
            is_zero = self.kind.startswith("zero") and param.requires_grad
            param.grad = means.get(name, torch.zeros_like(param) if is_zero else None)


def mean(gradients):
    names = dict.fromkeys(name for each in gradients for name in each)
    return {name: sum(each[name] for each in gradients if name in each) / len(gradients) for name in names}


class Subject:
    def __init__(self, kind, rule):
        self.kind, self.module, self.calls, is_dense = kind, Net(kind == "ddp"), [], rule == "dense"
        settings = ADAM | {"node_size": 2, "wire_bits": 32} | RULES[rule]
        groups = groups_of if is_dense else nn.Module.parameters
        if kind.startswith("zero"):
            trainee = prepare(self.module, Setup(kind, settings), groups=lambda model: list(groups(model)))
            self.model, self.optimizer = trainee.model, trainee.optimizer
        else:
            for each in (*self.module.blocks, self.module) if kind != "ddp" else ():
                fully_shard(each, mesh=mesh(2, 2) if kind == "hybrid" else mesh(RANKS))
            self.model = DistributedDataParallel(self.module) if kind == "ddp" else self.module
            self.optimizer = fsdp_lowrank.wrap(self.model, groups(self.module), **settings)
        self.set_rate = add_hooks(self.optimizer, self.calls) if is_dense else lambda *arguments: None

    def edit(self, names):
        params = dict(self.module.named_parameters())
        if self.kind in ("zero2", "zero3"):
            from deepspeed.utils import safe_get_full_grad, safe_set_full_grad

            gradients = {key: safe_get_full_grad(p) for key, p in params.items() if p.requires_grad and names}
            for name in names:
                EDITS[name](gradients, dist.get_rank() // 2)
            for key, gradient in gradients.items():
                safe_set_full_grad(params[key], gradient)
            return
        for name in names:
            gradients = {key: param.grad for key, param in params.items() if param.grad is not None}
            EDITS[name](gradients, dist.get_rank() // 2)
            for key, gradient in gradients.items():
                params[key].grad = gradient

    def step(self, index, step):
        rank, is_deepspeed = dist.get_rank(), self.kind.startswith("zero")
        for micro in range(step.passes):
            with self.model.no_sync() if self.kind == "ddp" and micro + 1 < step.passes else nullcontext():
                loss = self.model(100 * index + 10 * micro + rank, step.unused[rank]) / step.passes
                self.model.backward(loss) if is_deepspeed and index % 2 else loss.backward()
        self.edit(step.edits)
        if step.clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), step.clip)
            self.edit(step.edits_after_clip)
        if step.event == "one node skips" and rank >= 2:
            self.set_rate(self.optimizer, (), {})  # The hook runs only for the script's own steps.
            self.module.zero_grad()
        else:
            self.model.step() if is_deepspeed else self.optimizer.step()
            self.optimizer.zero_grad()


class OnTheMean(Follower):
    def follow_oracle(self, oracle):
        """The plain reference takes a step on the oracle's gradient."""
        pairs = zip(self.model.parameters(), oracle.model.parameters())
        self.follow(sum((own * param.grad.double()).sum() for own, param in pairs if param.grad is not None), 0.8)


class OnEachNodes:
    """The eigen rule measures each node's own gradient. Here bare engines are handed those, with no script around."""

    def __init__(self, model, optimizer):
        self.model, self.start = model, copy.deepcopy(model.state_dict())
        self.nodes = ThreadedNodes(model, [{"params": list(model.parameters())}], optimizer.settings, 2)
        for engine in self.nodes.engines:
            engine.layout.gradients.skips_unused = optimizer.engine.layout.gradients.skips_unused

    def follow_oracle(self, oracle):
        used = {name: param for name, param in self.model.named_parameters() if name in mean(oracle.by_node)}
        self.nodes.step(
            {
                p: torch.stack([node.get(name, torch.zeros_like(p)) for node in oracle.by_node])
                for name, p in used.items()
            }
        )

    def distance(self, weights):
        own = self.model.state_dict()
        moved = {name: (own[name] - self.start[name]).norm().clamp_min(1e-3) for name in weights}
        return max((weights[name] - own[name]).norm() / moved[name] for name in weights)


def run(kind, seed, folder, rule):
    is_dense = rule == "dense"
    steps, oracle = draw(seed, kind, is_dense), Oracle(kind)
    with as_for_a_large_model(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        subject, saved = Subject(kind, rule), None
        follower = None if is_dense else (OnTheMean if rule == "adam" else OnEachNodes)(Net(False), subject.optimizer)
        for index, step in enumerate(steps):
            if step.event == "save":
                fsdp_lowrank.save_checkpoint(folder, subject.optimizer)
                saved = copy.deepcopy([oracle.model.state_dict(), oracle.optimizer.state_dict()])
            if step.event == "roll back" and saved:
                fsdp_lowrank.load_checkpoint(folder, subject.optimizer)
                oracle.model.load_state_dict(saved[0])
                oracle.optimizer.load_state_dict(copy.deepcopy(saved[1]))
            for model, optimizer in ((subject.module, subject.optimizer), (oracle.model, oracle.optimizer)):
                change_state(step.event, model, optimizer, step)
            oracle.gradients(index, step)
            subject.step(index, step)
            weights = whole_weights(subject.optimizer.engine)
            assert replicas_agree(subject.optimizer.engine), (index, step)
            if is_dense:
                oracle.optimizer.step()
                expected = {name: oracle.model.get_parameter(name).detach().double() for name in weights}
                torch.testing.assert_close(
                    weights, expected, atol=2e-5, rtol=0, msg=lambda m, at=(index, step): f"{at} {m}"
                )
            else:
                follower.follow_oracle(oracle)
                assert follower.distance(weights) < TOLERANCE, (index, step)
                oracle.model.load_state_dict(weights, strict=False)
            torch.testing.assert_close(dict(subject.module.named_buffers()), dict(oracle.model.named_buffers()))


KINDS = ("ddp", "hybrid", "flat", "zero0", "zero1", "zero2", "zero3")


def seeded(seeds):
    quick = {("ddp", 0), ("hybrid", 0), ("zero2", 0)}
    cases = [(kind, seed) for kind in KINDS for seed in seeds]
    return [pytest.param(*case, marks=() if case in quick else pytest.mark.slow) for case in cases]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "seed"), seeded(range(6)))
def test_with_nothing_compressed_a_script_ends_on_adamws_weights(ranks, tmp_path, kind, seed):
    ranks(RANKS).run(run, kind, f"{kind} {seed}", tmp_path, "dense")


@pytest.mark.parametrize(("kind", "seed"), seeded(range(2)))
def test_with_compression_it_follows_the_reference_and_replicas_stay_equal(ranks, tmp_path, kind, seed):
    ranks(RANKS).run(run, kind, f"{kind} compressed {seed}", tmp_path, "adam")


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_under_the_default_rule_a_script_gives_the_step_of_each_nodes_gradient(ranks, tmp_path, kind):
    ranks(RANKS).run(run, kind, f"{kind} compressed 0", tmp_path, "eigen")
