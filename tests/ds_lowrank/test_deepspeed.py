import copy
import functools
from contextlib import nullcontext
from fractions import Fraction
from itertools import pairwise
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.zero import unwrap_model_for_generation

import ds_lowrank
from ds_lowrank._deepspeed import avoid_compiling
from ds_lowrank.engine import LowRankEngine
from lowrank_tools.training.audit import TOLERANCE, distance_from_reference
from lowrank_tools.training.backends import Setup, prepare
from lowrank_tools.training.probe import Probe, batch
from lowrank_tools.training.whole_state import replicas_agree
from tests.layouts import cases, identical, probe, train

BASE = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2}}
NAMED = BASE | {"optimizer": {"type": "LowRankAdam", "params": {"lr": 0.01, "rank": 5, "torch_adam": True}}}
ZERO = ("zero0", "zero1", "zero2", "zero3")


def initialize(config, optimizer=None, model=None, **options):
    avoid_compiling()
    model = model or Probe()
    optimizer = optimizer and optimizer(model.parameters())
    config = copy.deepcopy(config)
    return deepspeed.initialize(
        model=model, model_parameters=model.parameters(), optimizer=optimizer, config=config, **options
    )[0]


def losses(engine, steps=range(4)):
    values = []
    for step in steps:
        values.append(engine(batch(10 * step + dist.get_rank(), 4)))
        engine.backward(values[-1])
        engine.step()
    return [value.item() for value in values]


def each_way_of_naming_it():
    make = functools.partial(ds_lowrank.LowRankAdam, lr=0.01, rank=5)
    return [losses(initialize(*way)) for way in ((NAMED,), (BASE, make), (BASE, lambda params: make))]


def test_the_config_an_object_and_a_factory_give_the_same_run(ranks):
    named, given, made = ranks(2).run(each_way_of_naming_it)[0]
    assert named == given == made and len(set(named)) == 4


def adamw_with_and_without_the_import():
    config = BASE | {"optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}}
    engine = initialize(config)
    with mock.patch.object(DeepSpeedEngine, "__init__", DeepSpeedEngine.__init__.__wrapped__):
        return type(engine) is DeepSpeedEngine and losses(engine) == losses(initialize(config))


def test_other_optimizers_are_untouched(ranks):
    assert all(ranks(2).run(adamw_with_and_without_the_import))


def refusal(config, optimizer=None):
    with pytest.raises(ds_lowrank.LowRankError) as caught:
        initialize(config[dist.get_rank()] if isinstance(config, list) else config, optimizer)
    return str(caught.value)


def params(**values):
    return BASE | {"optimizer": {"type": "LowRankAdam", "params": values}}


@pytest.mark.parametrize(
    ("config", "optimizer", "message"),
    [
        (params(rnak=4), None, "Did you mean 'rank'"),
        (params(dense=["nothing"]), None, "matches no trainable parameter"),
        (BASE | {"optimizer": {"type": "LowRankAdam", "rank": 4}}, None, 'inside "params"'),
        (params(adam_w_mode=False), None, "'adam_w_mode' set to true"),
        ([params(rank=4), params(rank=0)], None, "'rank' is 0"),
        ([params(rank=4), params(rank=5)], None, "Ranks disagree on the setting 'rank'"),
        (params(max_grad_norm=2) | {"gradient_clipping": 1}, None, "Keep only gradient_clipping"),
        (NAMED, torch.optim.AdamW, "given twice"),
        (BASE | {"optimizer": {"type": "AdamW"}}, ds_lowrank.LowRankAdam, "given twice"),
        (
            NAMED | {"zero_optimization": {"stage": 3, "zero_quantized_gradients": True}},
            None,
            "zero_quantized_gradients",
        ),
        (NAMED | {"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, None, 'Set it to "cpu"'),
        (NAMED | {"tensor_parallel": {"autotp_size": 2}}, None, "autotp_size is 2"),
    ],
)
def test_what_cannot_work_is_refused_on_every_rank(ranks, config, optimizer, message):
    assert all(message in text for text in ranks(2).run(refusal, config, optimizer))


def pipeline():
    model = deepspeed.PipelineModule([torch.nn.Linear(40, 40) for _ in range(2)], num_stages=2, loss_fn=torch.dist)
    with pytest.raises(ds_lowrank.LowRankError, match="cannot work with a PipelineModule"):
        initialize(NAMED | {"zero_optimization": {"stage": 0}}, model=model)


def test_pipeline_parallelism_is_refused(ranks):
    ranks(2).run(initialize_only)
    ranks(2).run(pipeline)


def initialize_only():
    initialize(NAMED)


def in_fp16(backend, node_size, folder):
    with mock.patch.object(CPU_Accelerator, "is_fp16_supported", lambda self: True):
        config = {"fp16": {"initial_scale_power": 22, "hysteresis": 1, "loss_scale_window": 2}}
        low, again = (probe(backend, node_size, dtype="fp16", config=config) for _ in range(2))
    full, scales = probe(backend, node_size), []
    for _ in range(20):
        step = low.optimizer.stats.steps
        loss = train(low, [step])
        scales.append(low.optimizer.cur_scale)
        if not low.optimizer.overflow:
            assert loss == pytest.approx(train(full, [step]), rel=0.01)
            assert low.optimizer.stats.grad_norm == pytest.approx(full.optimizer.stats.grad_norm, rel=0.05)
    low.save(folder, {})
    again.load(folder)
    assert train(low, range(6)) == train(again, range(6))
    return scales, low.model.skipped_steps, low.optimizer.stats


@cases("2", "2x2", backends=ZERO)
def test_fp16_skips_overflows_and_its_scale_recovers(ranks, tmp_path, backend, world, node_size):
    scales, skipped, stats = ranks(world).run(in_fp16, backend, node_size, tmp_path / "save")[0]
    assert skipped == stats.skipped_steps > 0 and stats.steps > 8
    assert scales[0] < 2**22 and any(later > earlier for earlier, later in pairwise(scales))


def saved_and_converted(backend, node_size, folder):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    trainee = probe(
        backend,
        node_size,
        dtype="bf16",
        config={"zero_optimization": {"stage3_gather_16bit_weights_on_model_save": True}},
    )
    train(trainee, range(3))
    trainee.model.save_checkpoint(folder)
    trainee.model.save_16bit_model(folder)
    dist.barrier()
    weights, full = trainee.weights(), get_fp32_state_dict_from_zero_checkpoint(folder)
    low = torch.load(folder / "pytorch_model.bin")
    assert weights.keys() == full.keys() == low.keys()
    assert all(
        torch.equal(full[name].bfloat16(), value) and torch.equal(low[name], value) for name, value in weights.items()
    )
    assert not torch.equal(full["head.weight"], weights["head.weight"].float())
    train(trainee, [3])


@cases("3", "2x2", backends=ZERO)
def test_zero_to_fp32_and_the_16_bit_export_give_the_weights(ranks, tmp_path, backend, world, node_size):
    ranks(world).run(saved_and_converted, backend, node_size, tmp_path)
    assert (tmp_path / "zero_to_fp32.py").exists()


def there_and_back(folder):
    dense, ours = prepare(Probe(), Setup("zero2", dense=True)), probe("zero2", model=Probe(seed=1))
    train(dense, range(2))
    dense.model.save_checkpoint(folder / "dense")
    with pytest.raises(ds_lowrank.LowRankError, match="load_module_only=True"):
        ours.model.load_checkpoint(folder / "dense")
    ours.model.load_checkpoint(folder / "dense", load_module_only=True)
    assert identical(ours.weights(), dense.weights())
    train(ours, range(2))
    ours.model.save_checkpoint(folder / "ours")
    model = Probe(seed=2)
    model.load_state_dict(torch.load(folder / "ours/global_step2/mp_rank_00_model_states.pt")["module"])
    assert identical(model.state_dict(), ours.weights())


def test_starts_from_adamws_checkpoint_and_leaves_weights_for_it(ranks, tmp_path):
    ranks(2).run(there_and_back, tmp_path)


def resumed_from_stock(backend, dtype, folder):
    scheduler = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 9}}}
    dense = prepare(Probe(), Setup(backend, dense=True, dtype=dtype, config=scheduler))
    train(dense, range(2))
    dense.model.save_checkpoint(folder, client_state={"epoch": 7})
    with mock.patch.object(LowRankEngine, "imposed", {}):
        ours = prepare(Probe(seed=1), Setup("zero3", {"node_size": 2}, dtype=dtype, config=scheduler))
    with nullcontext() if dist.get_rank() else pytest.warns(UserWarning, match="fresh optimizer"):
        _, client_state = ours.model.load_checkpoint(folder)
    assert identical(ours.weights(), dense.weights()) and ours.model.get_lr() == dense.model.get_lr()
    return client_state["epoch"], ours.model.global_steps


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "dtype"), [("zero0", "bf16"), ("zero2", "fp32"), ("zero3", "bf16")])
def test_under_lowrank_run_adamws_checkpoint_gives_its_weights_and_its_place(ranks, tmp_path, backend, dtype):
    assert set(ranks(4).run(resumed_from_stock, backend, dtype, tmp_path)) == {(7, 2)}


def edited_and_sampled(modifier_rank):
    trainee = probe("zero3", 2)
    train(trainee, [0])
    weight = trainee.model.module.blocks[0].up.weight
    with deepspeed.zero.GatheredParameters(weight, modifier_rank=modifier_rank):
        weight.data.fill_(dist.get_rank() + 1)
    with unwrap_model_for_generation(trainee.model), torch.no_grad():
        assert trainee.model.module(batch(0, 2)).isfinite()
        values = weight.unique().tolist()
    train(trainee, [1])
    assert replicas_agree(trainee.optimizer.engine)
    return values


@pytest.mark.parametrize("modifier_rank", [0, 3])
def test_an_edit_of_gathered_weights_reaches_every_node_and_generation_can_unwrap(ranks, modifier_rank):
    assert ranks(4).run(edited_and_sampled, modifier_rank) == [[modifier_rank + 1]] * 4


def beyond_what_it_keeps(backend, folder):
    trainee = probe(backend)
    weight = trainee.model.module.head.weight
    with pytest.raises(ds_lowrank.LowRankError, match="offload_optimizer"):
        trainee.model.offload_states()
    with pytest.raises(ds_lowrank.LowRankError, match="GatheredParameters"):
        deepspeed.utils.safe_set_full_fp32_param(weight, torch.zeros(101, 35))
    assert deepspeed.utils.safe_get_full_grad(weight) is None
    trainee.model.save_checkpoint(folder, client_state={"ds_config": BASE})
    assert trainee.model.load_checkpoint(folder)[1] == {"ds_config": BASE}
    with pytest.warns(UserWarning, match="fractions.Fraction, which lowrank does not unpickle"):
        trainee.model.save_checkpoint(folder, client_state={"share": Fraction(1, 3)})


@pytest.mark.parametrize("backend", ["zero2", "zero3"])
def test_the_rest_of_deepspeeds_interface_answers_by_name(ranks, tmp_path, backend):
    ranks(2).run(beyond_what_it_keeps, backend, tmp_path)


def built_under_zero_init(node_size):
    avoid_compiling()
    with deepspeed.zero.Init(config_dict_or_path=BASE | {"zero_optimization": {"stage": 3}}):
        model = Probe()
    assert model.head.weight.numel() == 0
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        start = copy.deepcopy(model.state_dict())
    plain = Probe()
    plain.load_state_dict(start)
    config = {"zero_optimization": {"stage3_param_persistence_threshold": 0}}
    trainee = probe("zero3", node_size, model, config=config)
    assert len(model.head.weight.ds_tensor) == -(-101 * 35 // (node_size if node_size > 1 else dist.get_world_size()))
    return train(trainee, range(4)), train(probe("ddp", node_size, plain), range(4))


@pytest.mark.parametrize(("world", "node_size"), [(3, 1), (4, 2)])
@pytest.mark.slow
def test_zero_init(ranks, world, node_size):
    sharded, plain = ranks(world).run(built_under_zero_init, node_size)[0]
    assert sharded == pytest.approx(plain, rel=1e-4)


@pytest.mark.parametrize(
    "zero",
    [
        {"zero_hpz_partition_size": 2, "stage3_param_persistence_threshold": 0},
        {"stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 0},
        {"offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu"}},
    ],
)
@pytest.mark.slow
def test_stage_3_options_follow_the_reference(ranks, zero):
    assert ranks(4).run(distance_from_reference, Setup("zero3", config={"zero_optimization": zero}))[0] < TOLERANCE


def waits_of_the_gather_stream(folder):
    trainee, stream = probe("zero3"), mock.Mock()
    trainee.model.coordinator._DeepSpeedZeRoOffload__allgather_stream = stream
    train(trainee, range(2))
    trainee.save(folder, {})
    trainee.load(folder)
    return stream.wait_stream.call_count


def test_stage_3_gathers_only_after_a_step_or_a_load_has_written_the_weights(ranks, tmp_path):
    assert ranks(2).run(waits_of_the_gather_stream, tmp_path / "save") == [3, 3]


def rates():
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 4, "warmup_type": "linear"}}
    engine, seen = initialize(NAMED | {"scheduler": scheduler, "gradient_accumulation_steps": 2}), []
    for step in range(8):
        before = engine.optimizer.stats.bytes_sent
        losses(engine, [step])
        assert (engine.optimizer.stats.bytes_sent > before) == (step % 2 == 1)
        seen.append(engine.get_lr()[0])
    return seen[1::2]


def test_deepspeeds_scheduler_and_one_exchange_for_each_accumulated_step(ranks):
    assert ranks(2).run(rates)[0] == pytest.approx([0, 0.0025, 0.005, 0.0075])
