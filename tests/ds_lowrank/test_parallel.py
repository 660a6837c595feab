"""deepspeed.moe and Ulysses, inside a node."""

from contextlib import contextmanager
from unittest import mock

import deepspeed
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as collectives
from accelerate import ParallelismConfig
from accelerate.utils import DeepSpeedSequenceParallelConfig
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.utils import groups, safe_get_full_grad, safe_set_full_grad
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from torch import nn

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.sites import SECRET, Sites
from ds_lowrank import LowRankError
from ds_lowrank._deepspeed import avoid_compiling
from ds_lowrank.parallel import EXPERTS as EXPERTS_PATH
from lowrank_tools.cli import main
from lowrank_tools.training.probe import SETTINGS as EXACT
from lowrank_tools.training.probe import batch
from tests import huggingface
from tests.scripts import Script, gathered, mine

pytestmark = pytest.mark.slow
EXPERTS, WIDTH, VOCABULARY = 4, 36, 101
SETTINGS = {
    "eigen": {"rule": "eigen", "rank": 11},
    "adam": {"rule": "adam"},
    "local steps": {"rank": None, "refresh_every": None, "local_steps": 3, "compression": 8},
    "dense": {"dense": ["*"]},
}


class Mixture(nn.Module):
    """Each expert has the same first weights at any degree. The router drops no token, and draws no number."""

    def __init__(self, *degrees, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.ModuleList()
        for degree in degrees:
            expert = nn.Sequential(nn.Linear(WIDTH, 41), nn.Tanh(), nn.Linear(41, WIDTH))
            layer = MoE(WIDTH, expert, EXPERTS, degree, capacity_factor=EXPERTS, use_rts=False)
            every = {name: 0.2 * torch.randn(EXPERTS, *param.shape) for name, param in expert.named_parameters()}
            for index, own in enumerate(layer.get_submodule(EXPERTS_PATH)):
                number = dist.get_rank() % degree * layer.num_local_experts + index
                own.load_state_dict({name: weights[number] for name, weights in every.items()})
            self.layers.append(layer)

    def forward(self, tokens):
        hidden, balance = self.embedding(tokens[:, :-1]), 0
        for layer in self.layers:
            mixed, its_balance, _ = layer(hidden)
            hidden, balance = hidden + mixed, balance + its_balance
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1).float(), tokens[:, 1:].flatten()) + balance

    def whole(self, read=torch.Tensor.detach):
        """By the names that they have with no expert parallelism. Collective."""
        found = {}
        for name, param in self.named_parameters():
            path, is_expert, rest = name.partition(f".{EXPERTS_PATH}.")
            for rank, value in enumerate(gathered(read(param))):
                its_name = name
                if is_expert:
                    layer, (index, _, tail) = self.get_submodule(path), rest.partition(".")
                    its_name = f"{path}{is_expert}{rank % layer.ep_size * layer.num_local_experts + int(index)}.{tail}"
                found.setdefault(its_name, value)
        return found


def start(module, stage, settings=None, config=None, **options):
    """With no settings, it is stock's AdamW."""
    avoid_compiling()
    script, params = Script(f"zero{stage}", module), list(module.parameters())
    optimizer = {"type": "LowRankAdam", "params": EXACT | {"node_size": 2} | (settings or {})}
    if settings is None:
        optimizer = {"type": "AdamW", "params": {key: EXACT[key] for key in ("lr", "eps", "weight_decay")}}
        optimizer["params"]["torch_adam"] = True
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.5, "optimizer": optimizer} | (config or {})
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 50_000}
    if settings is None or stage == 2:  # Stock's scripts do this, and lowrank does not need it.
        params = split_params_into_different_moe_groups_for_optimizer({"params": params, "name": "all"})
    script.model, script.optimizer, _, _ = deepspeed.initialize(
        model=module, model_parameters=params, config=config, **options
    )
    return script


def assert_alike(first, second, atol=2e-4):
    torch.testing.assert_close(first.module.whole(), second.module.whole(), atol=atol, rtol=0)


def with_and_without(stage, degrees, settings, config):
    parallel, plain = (start(Mixture(*each), stage, settings, config) for each in (degrees, [1] * len(degrees)))
    with mock.patch("lowrank_core.comm.buckets.BUCKET_ELEMENTS", 3000):
        in_buckets = start(Mixture(*degrees), stage, settings, config)
    for step in range(8):
        for script in (parallel, in_buckets, plain):
            script.train([step])
        assert parallel.optimizer.stats.grad_norm == pytest.approx(plain.optimizer.stats.grad_norm, rel=1e-3)
    for script in (parallel, in_buckets, plain):
        script.optimizer.synchronize()
    assert_alike(parallel, plain)
    assert_alike(in_buckets, plain)
    assert plain.optimizer.stats.grad_norm > 0.5 and parallel.optimizer.stats.repairs == 0
    assert parallel.optimizer.stats.bytes_sent == pytest.approx(plain.optimizer.stats.bytes_sent, rel=0.02)


@pytest.mark.parametrize(
    ("stage", "degrees", "settings", "config"),
    [
        (2, (2, 2), SETTINGS["eigen"], {"gradient_accumulation_steps": 2}),
        (0, (2, 2), SETTINGS["adam"], {}),
        (2, (2, 2), SETTINGS["local steps"], {}),
        (1, (2, 4, 1), SETTINGS["eigen"] | {"node_size": 4}, {}),
    ],
    ids=["eigen", "adam", "local steps", "copies in a node"],
)
def test_experts_get_the_norms_and_weights_of_the_run_without_it(ranks, stage, degrees, settings, config):
    ranks(4).run(with_and_without, stage, degrees, settings, config)


def like_stock(folder):
    """Stock's own norm is not the gradient's when there are experts, so nothing is clipped."""
    config = {"gradient_clipping": 0.0}
    stock, ours = start(Mixture(2), 2, config=config), start(Mixture(2), 2, SETTINGS["dense"], config)
    for script in (stock, ours):
        script.train(range(4))
    assert_alike(ours, stock, 2e-5)
    stock.model.save_checkpoint(folder)
    dist.barrier()
    other = start(Mixture(1, seed=1), 2, SETTINGS["eigen"])
    other.model.load_checkpoint(folder, load_module_only=True)
    assert_alike(other, stock, 0)


@pytest.mark.filterwarnings("ignore:No trainable matrix")
def test_experts_are_trained_as_by_stock_and_loaded_from_its_checkpoint(ranks, tmp_path):
    ranks(4).run(like_stock, tmp_path)


def resumed(folder, settings):
    first, same, other = (start(Mixture(each, seed=seed), 2, settings) for each, seed in ((2, 0), (2, 1), (1, 1)))
    first.train(range(3))
    first.optimizer.synchronize()
    first.model.save_checkpoint(folder)
    exported = get_fp32_state_dict_from_zero_checkpoint(folder)
    torch.testing.assert_close(exported, first.module.whole(), atol=0, rtol=0)
    for script in (same, other):
        script.model.load_checkpoint(folder)
    for script in (first, same, other):
        script.train(range(3, 7))
    assert_alike(same, first, 0)
    assert_alike(other, first)


@pytest.mark.parametrize("settings", ["eigen", "local steps"])
def test_experts_resume_exactly_and_with_another_degree_and_are_exported_whole(ranks, tmp_path, settings):
    ranks(4).run(resumed, tmp_path, SETTINGS[settings])


_kept = {}


def train_wide(steps):
    """The first call starts the run. Return the bytes that the budget gives a step."""
    if not _kept:
        with mock.patch(f"{__name__}.WIDTH", 512):
            settings = {"rank": None, "refresh_every": None, "wire_bits": None, "node_size": None, "bits": 1}
            _kept["script"] = start(Mixture(2, 2), 2, settings)
    _kept["script"].train(steps)
    return sum(shard.info.numel for shard in _kept["script"].optimizer.engine.shards) / 8


def test_the_kernel_counts_the_budgets_bytes_between_nodes(machines):
    cluster = machines(2, 2)
    cluster.run(train_wide, range(3))
    sent, (budget, *_) = cluster.count(train_wide, range(3, 15))
    assert sent / 12 == pytest.approx(budget, rel=0.1)


def as_a_site(settings, degree):
    own = {"rank": None, "refresh_every": None, "wire_bits": None, "node_size": None, "local_steps": 4, "bits": 2}
    script = start(Mixture(degree), 2, settings | own)
    script.optimizer.synchronize()
    losses = []
    while script.optimizer.stats.run_steps < 30:
        losses += script.train([script.optimizer.site_seed + len(losses)])
    script.optimizer.synchronize()
    weights = script.module.whole()
    script.model.destroy()
    return weights, losses


def test_sites_with_different_degrees_train_and_export_one_model(tmp_path):
    with mock.patch.dict("os.environ", LOWRANK_SECRET=SECRET), Sites(2, tmp_path / "store") as sites:
        for index, degree in enumerate((2, 1)):
            sites.launch(index, degree).start(as_a_site, sites.settings(index), degree)
        (first, losses), (second, _) = sites.results((0, 1))
        assert main(["export", sites.store, str(tmp_path / "model")]) == 0
    for other in (second, safetensors.torch.load_file(tmp_path / "model/model.safetensors")):
        torch.testing.assert_close(other, first, atol=0, rtol=0)
    assert losses[-1] < losses[0] - 0.5


def edited_and_frozen(stage):
    scripts = [start(Mixture(degree, degree), stage, SETTINGS["eigen"]) for degree in (2, 1)]
    for step in range(6):
        gradients = []
        for script in scripts:
            script.module.layers[0].requires_grad_(step not in (2, 3))
            script.backward(step)
            if step == 5:
                gradients.append(script.module.whole(safe_get_full_grad))
                for param in script.module.layers[1].parameters():
                    safe_set_full_grad(param, 3 * safe_get_full_grad(param))
            script.step()
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=0)
    assert_alike(*scripts)


@pytest.mark.parametrize("stage", [1, 2])
def test_experts_can_be_frozen_for_a_while_and_their_gradients_edited(ranks, stage):
    ranks(4).run(edited_and_frozen, stage)


@contextmanager
def own_mesh():
    """DeepSpeed keeps a mesh for good."""
    with mock.patch.object(groups, "mesh_device", None):
        yield


class Sequences(nn.Module):
    """Each token sees the mean of its whole sequence. The loss is the sequence's, so a rank has a part of it."""

    parts = 1

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.mix = nn.Linear(WIDTH, WIDTH)

    def forward(self, inputs, labels):
        hidden = self.embedding(inputs)
        context = self.mix(hidden).mean(1, keepdim=True) / self.parts
        if self.parts > 1:
            context = collectives.all_reduce(context, group=groups.mesh_device.get_group("sequence_parallel"))
        logits = self.head(hidden + context.tanh())
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()) / self.parts


def train_on_parts(stage, settings, parts):
    rank, module = dist.get_rank(), Sequences()
    module.parts, config = parts, {"train_batch_size": 4 // parts}
    with own_mesh():
        script = start(module, stage, settings, config, mesh_param=(4 // parts, parts))
        for step in range(6):
            tokens = mine(step) if parts == 1 else batch(step, 24).chunk(4 // parts)[rank // parts]
            inputs, labels = (each.chunk(parts, 1)[rank % parts] for each in (tokens[:, :-1], tokens[:, 1:]))
            script.model.backward(script.model(inputs, labels))
            script.model.step()
    if settings is not None:
        script.optimizer.synchronize()
        assert script.optimizer.stats.last_step.tokens == 24 * 8
    return script.weights(), float(script.model.get_global_grad_norm())


def split_and_whole(stage, settings, other_settings, other_parts):
    split, other = train_on_parts(stage, settings, 2), train_on_parts(stage, other_settings, other_parts)
    torch.testing.assert_close(split, other, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("stage", "settings"), [(1, "eigen"), (2, "local steps"), (3, "eigen")])
def test_ulysses_gives_the_norm_tokens_and_weights_of_the_run_without_it(ranks, stage, settings):
    ranks(4).run(split_and_whole, stage, SETTINGS[settings], SETTINGS[settings], 1)


@pytest.mark.filterwarnings("ignore:No trainable matrix")
def test_ulysses_is_trained_as_by_stock(ranks):
    ranks(4).run(split_and_whole, 2, SETTINGS["dense"], None, 2)


def under_trainer(folder, is_stock):
    """Accelerate gives DeepSpeed an mpu, and DeepSpeed keeps its groups for good."""
    tokens = batch(0, 64)[:, :8]
    data = [{"input_ids": each, "labels": each, "position_ids": torch.arange(8)} for each in tokens]
    avoid_compiling()
    deepspeed.init_distributed("gloo")  # On a CPU, Accelerate does not.
    handler = DeepSpeedSequenceParallelConfig(sp_attn_implementation="sdpa")
    with huggingface.route("zero3", node_size=2, dense=["*"], wire_bits=32) as options:
        if is_stock:
            recipe = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto") | {"torch_adam": True}
            options["deepspeed"]["optimizer"] = {"type": "AdamW", "params": recipe}
        sizes = ParallelismConfig(sp_backend="deepspeed", sp_size=2, dp_shard_size=2, sp_handler=handler)
        trainer = huggingface.make_trainer(None, folder, data, parallelism_config=sizes, max_steps=4, **options)
        trainer.train()
        return [(row["loss"], row["grad_norm"]) for row in trainer.state.log_history if "loss" in row]


@pytest.mark.filterwarnings("ignore:No trainable matrix")
def test_trainers_ulysses_logs_stocks_losses_and_norms(tmp_path):
    logs = []
    for is_stock in (False, True):
        with Cluster(4) as cluster:
            logs.append(torch.tensor(cluster.run(under_trainer, tmp_path, is_stock)[0]))
    torch.testing.assert_close(*logs, rtol=1e-3, atol=0)


def where_the_groups_lie():
    default = {"node_size": None}
    assert start(Mixture(2), 2, default).optimizer.engine.layout.topology.nodes == 2
    with mock.patch.dict("os.environ", GROUP_RANK=str(dist.get_rank() // 2)):
        with pytest.raises(LowRankError, match=r"\[0, 1, 2, 3\] exchange .* Set ep_size to a divisor of 2"):
            start(Mixture(4), 2, default)
        with own_mesh(), pytest.raises(LowRankError, match="sequence-parallel size to a divisor of 2"):
            start(Sequences(), 2, default, mesh_param=(1, 4))
    with pytest.raises(LowRankError, match='Use "stage": 2'):
        start(Mixture(2), 3, default)
    model = Mixture(2)
    model.layers[0].get_submodule(EXPERTS_PATH)[0].register_buffer("count", torch.zeros(1))
    with pytest.raises(LowRankError, match="count is a buffer of an expert"):
        start(model, 2, default)


def test_a_node_holds_whole_groups_or_the_layout_is_refused(ranks):
    ranks(4).run(where_the_groups_lie)
