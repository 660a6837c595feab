"""Trainer and Accelerate, with each way of distributing."""

import json
import warnings
from contextlib import ExitStack
from pathlib import Path
from statistics import harmonic_mean
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from transformers import AutoModelForCausalLM

import ds_lowrank
import fsdp_lowrank
from lowrank_core import LowRankError
from lowrank_tools.training import models
from tests.huggingface import CONFIG, DATA, bare, fresh, fsdp_works_on_cpu, llama, make_trainer, route

WRAPPERS = {
    "zero2": deepspeed.DeepSpeedEngine,
    "zero3": deepspeed.DeepSpeedEngine,
    "fsdp2": FSDPModule,
    "fsdp1": FullyShardedDataParallel,
    "ddp": torch.nn.parallel.DistributedDataParallel,
}
ROUTES = list(WRAPPERS)


def train_and_resume(name, folder):
    logs = []
    for resume in (None, str(folder / "checkpoint-3")):
        with route(name) as options:
            more = {"save_steps": 3, "eval_strategy": "steps", "eval_steps": 3, "gradient_accumulation_steps": 2}
            trainer = make_trainer(
                llama(), folder, warmup_steps=2, weight_decay=0.1, max_grad_norm=0.5, **more, **options
            )
            trainer.train(resume)
            trainer.save_model(folder / "model")
            assert bare(trainer).stats.steps == 6 and bare(trainer).engine.strategy.matrices
            assert isinstance(trainer.model_wrapped, WRAPPERS[name])
            assert hasattr(trainer.model.lm_head.weight, "ds_tensor") == (name == "zero3")
            logs.append(
                (trainer.state.log_history, trainer.evaluate()["eval_loss"], bare(trainer).engine.expected_clip)
            )
    return logs


@pytest.mark.slow
@pytest.mark.parametrize("name", ROUTES)
def test_trainer_trains_logs_clips_saves_and_resumes(ranks, tmp_path, name):
    (history, final, clip), (resumed_history, resumed_final, _) = ranks(2).run(train_and_resume, name, tmp_path)[0]
    lines = [line for line in history if "loss" in line]
    assert len(lines) == 6 and lines[-1]["loss"] < lines[0]["loss"]
    assert lines[0]["learning_rate"] < lines[2]["learning_rate"] > lines[-1]["learning_rate"]
    assert all(0.5 < line["grad_norm"] < 10 and line["lowrank_bytes_saved"] > 0 for line in lines) and clip < 1
    assert resumed_final == final
    assert [line["loss"] for line in resumed_history if "loss" in line] == [line["loss"] for line in lines]
    with torch.no_grad():
        tokens = torch.stack([row["input_ids"] for row in DATA[:8]])
        saved = AutoModelForCausalLM.from_pretrained(tmp_path / "model")(tokens, labels=tokens).loss
    assert float(saved) == pytest.approx(final, rel=1e-4)


def resumed_from_another(name, folder, save_only_model):
    """The first run is stock's, and the third goes on with the second's model."""
    options = {"save_steps": 3, "save_only_model": save_only_model}
    with fresh():
        stock = make_trainer(llama(), folder / "stock", **options)
        stock.train()
    dist.barrier()
    with route(name) as switched_on, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        resumed = make_trainer(llama(), folder / "ours", **switched_on)
        resumed.train(str(folder / "stock/checkpoint-3"))
        again = make_trainer(resumed.model, folder / "again", **switched_on)
        again.train()
    lines = [[line for line in each.state.log_history if "loss" in line] for each in (stock, resumed, again)]
    return lines, [bare(each).stats.steps for each in (resumed, again)], [str(each.message) for each in caught]


@pytest.mark.parametrize("save_only_model", [False, True])
def test_trainer_goes_on_from_adamws_checkpoint_and_then_with_a_second_phase(ranks, tmp_path, save_only_model):
    (stock, resumed, again), steps, said = ranks(2).run(resumed_from_another, "ddp", tmp_path, save_only_model)[0]
    assert steps == [3, 6] and any("fresh optimizer" in message for message in said)
    assert resumed[3]["loss"] == pytest.approx(stock[3]["loss"])
    assert all(line["loss"] < stock[5]["loss"] and line["grad_norm"] > 0 for line in again[3:])
    assert save_only_model or resumed[3]["learning_rate"] == stock[3]["learning_rate"]


_trainers = []


def set_up_for_counting(name, node_size, folder):
    stack = ExitStack()
    model = models.build_llama(models.llama_config(models.PRESETS["tiny"]), 0)
    options = stack.enter_context(route(name, hybrid=node_size > 1))
    _trainers[:] = [stack, make_trainer(model, folder, max_steps=16, logging_steps=100, **options)]


def bytes_in_steps_5_to_16():
    stack, trainer = _trainers
    readings = {}

    class Read(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step in (4, 16):
                dist.barrier()
                table = Path("/proc/thread-self/net/dev").read_text()
                readings[state.global_step] = int(table.partition("eth0:")[2].split()[8])

    with stack:
        trainer.add_callback(Read)
        trainer.train()
    return (readings[16] - readings[4]) / 12


@pytest.mark.parametrize(("name", "node_size"), [("zero2", 1), ("fsdp2", 2)])
@pytest.mark.slow
def test_trainer_sends_what_lowrank_train_does(machines, tmp_path, name, node_size):
    from benchmarks.traffic import measure
    from lowrank_tools.training.backends import Setup

    cluster = machines(2, node_size)
    cluster.run(set_up_for_counting, name, node_size, tmp_path)
    under_trainer = cluster.run(bytes_in_steps_5_to_16)[0]
    assert under_trainer == pytest.approx(measure(cluster, Setup(name), "tiny", 12).kernel, rel=0.1)


def accelerate_loop(name, folder):
    def run(steps, load):
        with route(name):
            plugins = {}
            model = llama()
            if name.startswith("zero"):
                config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0.5}
                config["zero_optimization"] = {"stage": int(name[-1]), "offload_optimizer": {"device": "cpu"}}
                plugins["deepspeed_plugin"] = DeepSpeedPlugin(config, zero3_init_flag=False)
            elif "fsdp" in name:
                plugins["fsdp_plugin"] = FullyShardedDataParallelPlugin(
                    fsdp_version=int(name[-1]),
                    auto_wrap_policy="transformer_based_wrap",
                    use_orig_params=name == "fsdp1" or None,
                )
            accelerator = Accelerator(cpu=not name.startswith("zero"), **plugins)
            optimizer = (ds_lowrank.LowRankAdam if name.startswith("zero") else torch.optim.AdamW)(
                model.parameters(), lr=0.01
            )
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
            if load:
                accelerator.load_state(folder)
            for step in steps:
                tokens = DATA[2 * step + dist.get_rank()]["input_ids"][None]
                loss = model(tokens, labels=tokens).loss
                accelerator.backward(loss)
                norm = accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                if step == 1:
                    accelerator.save_state(folder)
            engine = optimizer.optimizer.engine
            return loss.item(), float(norm), engine.stats.steps, engine.expected_clip, optimizer.param_groups[0]["lr"]

    return run(range(5), False), run(range(2, 5), True)


@pytest.mark.parametrize("name", ROUTES)
@pytest.mark.slow
def test_accelerate_trains_clips_and_resumes(ranks, tmp_path, name):
    for straight, resumed in ranks(2).run(accelerate_loop, name, tmp_path):
        _, norm, steps, clip, lr = straight
        assert resumed == straight and norm > 0.5 and steps == 5 and clip < 1 and lr < 0.007


def two_models_under_accelerate(ours, folder):
    """The model at the place `ours` has lowrank's optimizer, and the other a stock one."""

    def run(steps, load):
        with fresh(), fsdp_works_on_cpu():
            plugin = FullyShardedDataParallelPlugin(fsdp_version=1, use_orig_params=True, sync_module_states=False)
            accelerator, pairs = Accelerator(cpu=True, fsdp_plugin=plugin), []
            for place in range(2):
                torch.manual_seed(place)
                model = accelerator.prepare(torch.nn.Linear(8, 4 + place))
                optimizer = fsdp_lowrank.wrap(model) if place == ours else torch.optim.AdamW(model.parameters())
                pairs.append((model, accelerator.prepare(optimizer)))
            if load:
                accelerator.load_state(folder)
            losses = []
            for step in steps:
                for model, optimizer in pairs:
                    inputs = torch.randn(4, 8, generator=torch.Generator().manual_seed(2 * step + dist.get_rank()))
                    losses.append(model(inputs).square().mean())
                    accelerator.backward(losses[-1])
                    optimizer.step()
                    optimizer.zero_grad()
                if step == 1:
                    accelerator.save_state(folder)
            if ours is not None:
                pairs[ours][1].optimizer.detach()
            return [loss.item() for loss in losses[-2:]]

    return run(range(5), False), run(range(2, 5), True)


@pytest.mark.parametrize("ours", [0, 1])
@pytest.mark.slow
def test_accelerate_saves_a_stock_optimizer_beside_lowranks_under_fsdp(ranks, tmp_path, ours):
    """On CPU, FSDP1 does not resume a stock optimizer exactly, so that one is compared with a run without lowrank."""
    all_stock = ranks(2).run(two_models_under_accelerate, None, tmp_path / "stock")
    for (straight, resumed), (_, stock) in zip(ranks(2).run(two_models_under_accelerate, ours, tmp_path), all_stock):
        assert resumed[ours] == straight[ours] and resumed[1 - ours] == stock[1 - ours]
    assert (tmp_path / f"optimizer_{ours}_lowrank").is_dir()


def with_another_optimizer(folder):
    with route("ddp") as options, pytest.raises(LowRankError, match="SGD is about to take a dense step"):
        make_trainer(llama(), folder, optim="sgd", **options).train()


def test_enable_never_lets_another_optimizer_train_densely(ranks, tmp_path):
    ranks(2).run(with_another_optimizer, tmp_path)


def build(kind):
    small = {
        "vocab_size": 128,
        "hidden_size": 48,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    torch.manual_seed(0)
    if kind == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=128, n_embd=48, n_layer=2, n_head=4))
    if kind == "roberta":
        return transformers.RobertaForSequenceClassification(
            transformers.RobertaConfig(max_position_embeddings=40, **small)
        )
    if kind == "experts":
        return transformers.MixtralForCausalLM(
            transformers.MixtralConfig(num_key_value_heads=4, num_local_experts=4, **small)
        )
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_key_value_heads=2, **small | {"hidden_size": 64})
    )
    if kind == "lora":
        import peft

        return peft.get_peft_model(model, peft.LoraConfig(r=32, task_type="CAUSAL_LM", modules_to_save=["lm_head"]))
    return model


def fine_tune(name, kind, folder):
    data = [row | {"labels": 1} for row in DATA] if kind == "roberta" else DATA
    with route(name) as options:
        if (name, kind) == ("fsdp2", "roberta"):  # Accelerate's own choice of modules shards the embedding twice.
            options["fsdp_config"]["transformer_layer_cls_to_wrap"] = ["RobertaLayer"]
        trainer = make_trainer(build(kind), folder, data, **options)
        trainer.train()
    engine = bare(trainer).engine
    compressed = {shard.info.name: shard.info for matrices in engine.strategy.matrices for shard in matrices.shards}
    dense = [shard.info.name for shard in engine.shards if shard.info.name not in compressed]
    return [line["loss"] for line in trainer.state.log_history if "loss" in line], compressed, dense


@pytest.mark.parametrize("name", ["zero2", "fsdp2"])
@pytest.mark.parametrize(
    ("kind", "matrix", "embedding", "left_dense"),
    [
        ("gpt2", "attn.c_attn.weight", "wte.weight", "c_attn.bias"),
        ("roberta", "classifier.dense.weight", "word_embeddings.weight", "classifier.out_proj.weight"),
        ("grouped", "k_proj.weight", "lm_head.weight", "norm.weight"),
        ("experts", "experts.gate_up_proj", "lm_head.weight", "gate.weight"),
        ("lora", "default.weight", None, "lora_A.default.weight"),
    ],
)
@pytest.mark.slow
def test_fine_tunes_each_kind_of_model(ranks, tmp_path, name, kind, matrix, embedding, left_dense):
    losses, compressed, dense = ranks(2).run(fine_tune, name, kind, tmp_path)[0]
    assert losses[-1] < losses[0]
    assert any(key.endswith(matrix) for key in compressed) and any(key.endswith(left_dense) for key in dense)
    assert not any("lora_" in key for key in compressed)
    assert not embedding or any(key.endswith(embedding) and info.embedding for key, info in compressed.items())


def with_config(config, folder, **options):
    with fresh(), mock.patch.object(CPU_Accelerator, "is_fp16_supported", lambda self: True):
        trainer = make_trainer(None, folder, deepspeed=config, **options)
        trainer.train()
        return bare(trainer).stats, [line["loss"] for line in trainer.state.log_history if "loss" in line]


def with_real_config(config, folder):
    """Trainer insists that its arguments repeat each value that the config fixes."""
    params, accumulation = config["optimizer"]["params"], config.get("gradient_accumulation_steps", "auto")
    micro = config.get("train_micro_batch_size_per_gpu", "auto")
    if isinstance(total := config.get("train_batch_size"), int):
        micro = total // 2 if micro == "auto" else micro
        accumulation = total // (2 * micro)
    fixed = {
        "learning_rate": params.get("lr"),
        "weight_decay": params.get("weight_decay"),
        "adam_epsilon": params.get("eps"),
    }
    fixed |= dict(zip(("adam_beta1", "adam_beta2"), params.get("betas", ())))
    fixed |= {"per_device_train_batch_size": micro, "gradient_accumulation_steps": accumulation}
    fixed |= {"max_grad_norm": config.get("gradient_clipping")} | {
        k: config.get(k, {}).get("enabled") for k in ("bf16", "fp16")
    }
    options = {key: value for key, value in fixed.items() if isinstance(value, int | float)}
    return with_config(config, folder, max_steps=8, warmup_steps=2, **options)


def without_trainer(config, folder):
    """Trainer itself refuses a config with no zero_optimization."""
    with fresh(), mock.patch.object(CPU_Accelerator, "is_fp16_supported", lambda self: True):
        model, losses = llama(), []
        engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
        for _ in range(8 * engine.gradient_accumulation_steps()):
            losses.append(engine(DATA[0]["input_ids"][None], labels=DATA[0]["labels"][None]).loss)
            engine.backward(losses[-1])
            engine.step()
        return engine.optimizer.stats, [loss.item() for loss in losses]


@pytest.mark.slow
def test_real_configs_train_with_only_their_optimizer_changed(ranks, tmp_path, shared):
    paths = sorted((shared / "deepspeed-configs").glob("*.json"))
    assert paths
    for path in paths:
        config = json.loads(path.read_text())
        old = config.get("optimizer", CONFIG["optimizer"] | {"type": "AdamW"})
        kept = old["params"] if old["type"] in ("Adam", "AdamW") else {"lr": old["params"]["lr"]}
        config["optimizer"] = {"type": "LowRankAdam", "params": kept}
        stats, losses = ranks(2).run(
            with_real_config if "zero_optimization" in config else without_trainer, config, tmp_path
        )[0]
        assert stats.steps >= 2 and stats.steps + stats.skipped_steps == 8 and stats.refreshes, path.name
        assert min(losses[-3:]) < losses[0], path.name


def test_bytes_saved_reach_deepspeeds_monitors(ranks, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monitors = {
        name: {"enabled": True, "output_path": str(tmp_path), "job_name": name}
        for name in ("csv_monitor", "tensorboard")
    }
    stats, _ = ranks(2).run(with_config, CONFIG | monitors, tmp_path)[0]
    (table,) = tmp_path.glob("csv_monitor/*lowrank_bytes_saved.csv")
    assert float(table.read_text().split(",")[-1]) == stats.dense_bytes - stats.bytes_sent
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("Train/lowrank_saving")
    assert harmonic_mean(event.value for event in events) == pytest.approx(stats.saving)  # Each is of one step.
