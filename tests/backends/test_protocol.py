"""No loop can make ranks disagree about a step: random sequences of calls that differ between ranks."""

import copy
import random
import warnings
from collections import Counter
from contextlib import ExitStack, nullcontext, suppress
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fsdp_lowrank
from lowrank_core import LowRankError
from lowrank_core.engine import passes, pending
from lowrank_core.engine.pending import PendingStep
from lowrank_tools.training.audit import TOLERANCE, as_for_a_large_model, follower_of
from lowrank_tools.training.backends import Setup, prepare
from lowrank_tools.training.probe import SETTINGS, batch
from lowrank_tools.training.whole_state import replicas_agree, whole_weights
from tests.layouts import everything, identical, probe, train

LAYERS, WIDTH, STEPS = 6, 33, 14


class Failure(Exception):
    pass


class FailsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden):
        return hidden.clone()

    @staticmethod
    def backward(context, gradient):
        raise Failure


class Stack(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))

    def forward(self, seed, skipped=(), fails_at=None):
        hidden = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(seed))
        for index, layer in enumerate(self.layers):
            hidden = FailsInBackward.apply(hidden) if index == fails_at else hidden
            hidden = hidden if index in skipped else hidden + layer(hidden).tanh()
        return hidden.square().mean()


class Player:
    """A model under lowrank, and a twin with plain `.grad` that is given the same calls."""

    def __init__(self, kind, seed, rule):
        self.kind, self.twin, model = kind, Stack(seed), Stack(seed)
        settings = SETTINGS | {"rule": rule, "node_size": 2}
        if kind.startswith("zero"):
            trainee = prepare(model, Setup(kind, settings))
            self.model, self.optimizer = trainee.model, trainee.optimizer
        else:
            self.model = DistributedDataParallel(model) if kind == "ddp" else model
            self.optimizer = fsdp_lowrank.wrap(self.model, **settings)
        self.follower = follower_of(Stack(seed), self.optimizer)
        self.max_norm, self.clipped_by, self.was_clipped = None, 1.0, False

    def forward(self, seed, with_grad):
        with torch.set_grad_enabled(with_grad):
            self.model(seed)

    def backward(self, seed, synced=True, times=1, **options):
        if self.kind == "zero1":
            self.model.set_gradient_accumulation_boundary(synced)
        with self.model.no_sync() if self.kind == "ddp" and not synced else nullcontext():
            for model in (self.model, self.twin):
                loss = model(seed, **options)
                backward = getattr(model, "backward", torch.Tensor.backward)
                for _ in range(times):
                    with suppress(Failure):
                        backward(loss, retain_graph=True)

    def edit(self, factor):
        """ZeRO-2 has no `.grad` to edit."""
        for model in (self.model, self.twin) if self.kind != "zero2" else ():
            for param in list(model.parameters())[1::3]:
                if param.grad is not None:
                    param.grad.data.mul_(factor)

    def zero_grad(self):
        self.model.zero_grad()
        if self.kind != "zero2":  # Stock ZeRO-2 ignores it.
            self.twin.zero_grad()

    def clip(self, max_norm):
        """It scales the gradients there and then, unless other ranks are in their step already."""
        nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)
        pending = self.optimizer.engine.pending
        for param in self.twin.parameters():
            if param.grad is not None:
                param.grad.mul_((pending.clipped_by or 1.0) / self.clipped_by)
        self.clipped_by = pending.clipped_by or 1.0

    def step(self):
        if self.kind.startswith("zero"):
            self.model.set_gradient_accumulation_boundary(True)
            self.model.step()
        else:
            self.optimizer.step()

    def gradients_by_node(self):
        """Those of the twins, for each parameter that has one on any rank."""
        gradients = {}
        for name, param in self.twin.named_parameters():
            by_rank = torch.zeros(dist.get_world_size(), *param.shape, dtype=torch.float64)
            by_rank[dist.get_rank()] = 0 if param.grad is None else param.grad
            is_used = torch.tensor(int(param.grad is not None))
            dist.all_reduce(by_rank)
            dist.all_reduce(is_used)
            if is_used or not self.optimizer.engine.layout.gradients.skips_unused:
                gradients[name] = by_rank.unflatten(0, (-1, 2)).mean(1) / self.clipped_by
        return gradients

    def follow(self):
        """The reference takes a step with the twins' gradients. It is told what clipping has done."""
        gradients = self.gradients_by_node()
        limit = torch.tensor(self.max_norm or torch.inf, dtype=torch.float64)
        dist.all_reduce(limit, dist.ReduceOp.MIN)
        if self.was_clipped:
            limit = limit.clamp_max(
                self.clipped_by * (self.optimizer.stats.grad_norm + 1e-6) if self.clipped_by < 1 else 1e30
            )
        max_norm = float(limit) if limit < torch.inf else None
        if self.optimizer.settings.rule == "eigen":
            self.follower.follow_nodes(gradients, max_norm)
        else:
            weights = dict(self.follower.model.named_parameters())
            loss = sum((weights[name] * each.mean(0)).sum() for name, each in gradients.items())
            self.follower.follow(loss, max_norm)
        self.twin.load_state_dict(whole_weights(self.optimizer.engine))
        self.twin.zero_grad()
        self.max_norm, self.clipped_by, self.was_clipped = None, 1.0, False


def any_call(player, own):
    seed = own.randrange(10**6)
    calls = [
        lambda: player.forward(seed, with_grad=seed % 2 == 0),
        lambda: player.backward(seed),
        lambda: player.backward(seed, synced=False),
        lambda: player.backward(seed, skipped=own.sample(range(LAYERS), 2)),
        lambda: player.backward(seed, times=2),
        lambda: player.backward(seed, fails_at=own.randrange(1, LAYERS)),
        lambda: player.edit(own.choice([0.0, -1.0, 0.5])),
    ]
    own.choice(calls)()


def play_step(players, shared, own):
    """`shared` draws the same numbers on every rank, and `own` does not."""

    def mischief():
        for _ in range(own.randrange(4)):
            any_call(own.choice(players), own)

    is_irregular, clips = shared.random() < 0.4, not players[0].kind.startswith("zero")
    if is_irregular and shared.random() < 0.2:  # All ranks drop a whole step's gradients.
        for player in players:
            for _ in range(player.optimizer.engine.forecast.rounds):
                player.backward(own.randrange(10**6))
            player.zero_grad()
    if is_irregular and own.random() < 0.3:  # This rank alone drops a pass that has failed, or was under no_sync.
        has_no_sync = players[0].kind in ("ddp", "zero1") and own.random() < 0.5
        players[0].backward(own.randrange(10**6), **{"synced": False} if has_no_sync else {"fails_at": 3})
        players[0].zero_grad()
    if is_irregular and shared.random() < 0.5:
        mischief()
    for player in own.sample(players, len(players)):
        if not is_irregular or own.random() < 0.8:
            player.backward(own.randrange(10**6))
    if is_irregular:
        mischief()
        dist.barrier()  # As when a script averages its loss.
    for player in players:
        for _ in range(shared.randrange(3) * clips):
            player.clip(shared.uniform(0.5, 5))
            player.was_clipped = True
            if is_irregular:
                mischief()
    for player in players:
        if clips and dist.get_rank() and own.random() < 0.3:  # The first rank goes straight to the step.
            player.max_norm = own.uniform(0.5, 5)
            player.clip(player.max_norm)
        player.step()
        player.follow()


def play(kind, seed, rule):
    paths = Counter()

    def counting(step, intent, stock=PendingStep._first_attempt):
        has_left_early = step._early is not None and step.chunks_gone > 0
        averages = stock(step, intent)
        paths["early" if has_left_early else "careful", averages.vote.stale] += 1
        return averages

    with ExitStack() as stack:
        stack.enter_context(as_for_a_large_model())
        stack.enter_context(mock.patch.object(passes, "MEMORY", 1))
        stack.enter_context(mock.patch.object(pending, "PATIENCE_SECONDS", 0.01))
        stack.enter_context(mock.patch.object(PendingStep, "_first_attempt", counting))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("error", UserWarning)
        players = [Player(kind, 0, rule), Player(kind, 1, rule)]
        shared, own = random.Random(seed), random.Random(f"{seed} {dist.get_rank()}")
        for _ in range(STEPS):
            play_step(players, shared, own)
    engines = [player.optimizer.engine for player in players]
    assert all(replicas_agree(engine) and engine.stats.steps == STEPS for engine in engines)
    return max(p.follower.distance(whole_weights(p.optimizer.engine)) for p in players), paths


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["eigen", "adam"])
@pytest.mark.parametrize(("world", "kind", "seed"), [(4, "ddp", 0), (4, "plain", 1), (4, "zero1", 2), (6, "zero2", 3)])
def test_any_calls_on_two_models_give_the_step_of_the_gradients_that_ranks_hold(ranks, world, kind, seed, rule):
    distances, paths = zip(*ranks(world).run(play, kind, seed + world, rule))
    assert max(distances) < TOLERANCE
    assert {("early", False), ("early", True), ("careful", False)} <= set().union(*paths)


def collectives_under_no_sync(kind):
    with as_for_a_large_model():
        player, counts = Player(kind, 0, "adam"), []
    for step in range(2):
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as calls:
            for synced in (False, False, True):
                player.backward(step, synced)
                player.optimizer.engine.parts.background.wait()
                counts.append(calls.call_count)
        player.step()
    return counts[3:]


@pytest.mark.parametrize("kind", ["ddp", "zero1"])
def test_nothing_is_reduced_under_no_sync_or_before_a_manual_boundary(ranks, kind):
    for first, second, last in ranks(4).run(collectives_under_no_sync, kind):
        assert first == second == 0 and last >= LAYERS


def with_a_backward_after_the_clip(backend, node_size):
    clipping, plain, norms = probe(backend, node_size), probe(backend, node_size), []
    for step in range(3):
        for trainee in (clipping, plain):
            for weight in (1, 9):
                tokens = batch(4 * step + dist.get_rank(), 4)
                trainee.backward(lambda model, weight=weight, tokens=tokens: weight * model(tokens))
                if trainee is clipping and (weight == 1 or step == 0):
                    norms.append(float(trainee.optimizer.clip_grad_norm_(1e9)))
            trainee.step()
    torch.testing.assert_close(everything(clipping), everything(plain), atol=1e-4, rtol=1e-3)
    return norms[1] / norms[0]


@pytest.mark.parametrize("backend", ["ddp", "fsdp2", "fsdp1"])
@pytest.mark.parametrize(("world", "node_size"), [(2, 1), (4, 2)])
def test_a_backward_pass_after_the_clip_counts(ranks, backend, world, node_size):
    assert ranks(world).run(with_a_backward_after_the_clip, backend, node_size) == pytest.approx([10] * world, rel=1e-3)


def with_nodes_that_differ(backend):
    """The ranks of a node run the same passes, as a sharded model needs."""
    with as_for_a_large_model():
        trainee, chance = probe(backend, 2), random.Random(dist.get_rank() // 2)
    with mock.patch.object(passes, "MEMORY", 1):
        for step in range(8):
            for index in range(chance.choice([1, 1, 2, 3])):
                tokens = batch(100 * step + 10 * index + dist.get_rank(), 4)
                trainee.backward(lambda model, tokens=tokens: model(tokens))
            trainee.step()
    assert replicas_agree(trainee.optimizer.engine)
    return whole_weights(trainee.optimizer.engine)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fsdp2", "fsdp1"])
def test_the_nodes_of_a_sharded_model_may_differ_in_their_micro_batches(ranks, backend):
    sharded, plain = (ranks(4).run(with_nodes_that_differ, each)[0] for each in (backend, "ddp"))
    torch.testing.assert_close(sharded, plain, atol=1e-4, rtol=0)


def zeroing_between_micro_batches(backend):
    trainees = [probe(backend, accumulation=3) for _ in range(2)]
    for step in range(6):
        trainees[1].model.zero_grad()
        trainees[1].optimizer.zero_grad()
        for engine in (trainee.model for trainee in trainees):
            engine.backward(engine(batch(2 * step + dist.get_rank(), 4)))
            engine.step()
    return identical(*map(everything, trainees))


@pytest.mark.parametrize(("backend", "is_ignored"), [("zero1", False), ("zero2", True), ("zero3", True)])
def test_zero_grad_between_micro_batches_means_what_it_does_in_stock_deepspeed(ranks, backend, is_ignored):
    assert ranks(2).run(zeroing_between_micro_batches, backend) == [is_ignored] * 2


def with_ddp_out_of_sight_of_hooks(way):
    """DDP would complain of the layer that was skipped."""
    with fsdp_lowrank.enable() if way == "enable" else nullcontext():
        model = DistributedDataParallel(Stack(0))
        optimizer = torch.optim.AdamW(model.parameters()) if way == "enable" else fsdp_lowrank.wrap(model)
        for step in range(3):
            (model if way == "enable" else model.forward)(step, skipped=[dist.get_rank()]).backward()
            assert model.module.layers[dist.get_rank()].weight.grad is None and model.require_backward_grad_sync
            optimizer.step()
    return replicas_agree(optimizer.engine)


@pytest.mark.parametrize("way", ["enable", "forward"])
def test_ddp_is_silent_in_the_forward_pass_that_attaches_and_in_a_direct_call(ranks, way):
    assert all(ranks(2).run(with_ddp_out_of_sight_of_hooks, way))


def inside_join():
    trainee = probe("ddp")
    with pytest.raises(LowRankError, match="equally often on every rank"), trainee.model.join():
        train(trainee, range(2 + dist.get_rank()))
    if dist.get_rank():
        train(trainee, [0])
    else:
        trainee.step()
    return replicas_agree(trainee.optimizer.engine)


def test_ddps_join_is_refused_at_once_and_the_advice_works(ranks):
    assert all(ranks(2).run(inside_join))


def resumed_with_accumulation():
    straight = probe("ddp", 2, accumulation=3)
    straight.model.no_sync = nullcontext
    train(straight, range(3))
    weights, state = copy.deepcopy((straight.model.state_dict(), straight.optimizer.state_dict()))
    resumed = probe("ddp", 2, accumulation=3)
    resumed.model.no_sync = nullcontext
    if dist.get_rank() == 0:
        resumed.backward(lambda model: model(batch(0, 4)))
    resumed.model.load_state_dict(weights)
    resumed.optimizer.load_state_dict(state)
    for trainee in (straight, resumed):
        train(trainee, range(3, 5))
    return identical(everything(straight), everything(resumed))


def test_a_load_ends_a_step_that_one_rank_has_begun_and_resumes_accumulation_exactly(ranks):
    assert all(ranks(4).run(resumed_with_accumulation))


def skipped_at_a_published_refresh():
    trainee = probe("ddp", preset="tsr-adam", refresh_every=2, wire_bits=None)
    train(trainee, range(2))
    before = everything(trainee)
    trainee.backward(lambda model: model(batch(0, 4)) + trainee.model.module.blocks[0].gain.sum() * torch.inf)
    trainee.step()
    return trainee.optimizer.step_was_skipped and identical(before, everything(trainee))


def test_a_skipped_step_leaves_the_published_recipes_bases_alone(ranks):
    assert all(ranks(2).run(skipped_at_a_published_refresh))


def test_the_published_recipe_refuses_a_residual():
    with pytest.raises(LowRankError, match="no step that would send a residual"):
        fsdp_lowrank.wrap(nn.Linear(40, 40), preset="tsr-adam", residual=True)
