"""`lowrank train`. Launchers run it as a module: `deepspeed --module lowrank_tools.train`."""

import argparse
import json
import os
import sys
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lowrank_core import LowRankError
from lowrank_core.comm.agreement import on_every_rank, require_agreement
from lowrank_core.comm.collectives import world_rank, world_size
from lowrank_core.comm.topology import resolve_node_size
from lowrank_tools.commands.arguments import add_launch, add_settings, add_text, at_least, positive
from lowrank_tools.data.corpus import Corpus
from lowrank_tools.data.tokenizer import load_tokenizer
from lowrank_tools.data.tokens import cache_tokens, is_cache
from lowrank_tools.training.backends import BACKENDS, DTYPES, Trainee, prepare
from lowrank_tools.training.launch import process_group, rank_device, say
from lowrank_tools.training.loop import Intervals, Loop
from lowrank_tools.training.model_folder import replace_model_folder
from lowrank_tools.training.model_source import checked_config
from lowrank_tools.training.recipe import make_recipe, preset_of

from . import units
from .planner.shapes import describe_model
from .training import models

LARGEST_BATCH = 1 << 24
STOPPED = 143
"""The exit status after a signal, so that a scheduler does not take the run for finished."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_text(parser)
    add, count = parser.add_argument, at_least(1)
    add("--model", default="tiny", help=f"{', '.join(models.PRESETS)}; or a transformers config file or model folder")
    add("--output", type=Path, default=Path("runs/train"), help="for metrics, checkpoints and the model")
    add("--token-cache", type=Path, help="where tokens are cached (default: beside the output folder)")
    add("--config", "--deepspeed_config", type=Path, help="a DeepSpeed JSON config; flags override it")
    add("--backend", choices=BACKENDS, help="default: the config's ZeRO stage, or zero2")
    add("--optimizer", choices=("lowrank", "adamw"), help="default: the config's, or lowrank")
    add(
        "--node-size",
        type=count,
        help="ranks that share a fast link (default: those of a machine, if there are several)",
    )
    add("--dtype", choices=DTYPES, help="default: the config's, or fp32")
    add_settings(parser)
    add("--steps", type=count, default=1000)
    add("--batch-size", type=at_least(1, LARGEST_BATCH), help="sequences a step, over all workers")
    add("--micro-batch-size", type=count, help="the most sequences in one forward pass")
    add("--sequence-length", type=count)
    add("--lr", type=positive, help="the peak learning rate")
    add("--embedding-lr-factor", type=positive, help="the rate of embeddings, head and norms, as a multiple of --lr")
    add("--activation-checkpointing", action="store_true")
    add("--seed", type=at_least(0, 2**31 - 1), default=0)
    add("--log-every", type=count, default=10)
    add("--eval-every", type=at_least(0), default=500, help="0: only at the end")
    add("--eval-sequences", type=count, default=1024)
    add("--save-every", type=at_least(0), default=500, help="0: only at the end, and on a signal")
    add("--resume-from", type=Path, help="a checkpoint's folder (default: the newest good one in --output)")
    add_launch(parser)


def run(args: argparse.Namespace) -> int:
    with process_group(args.timeout):
        row = train(args)
        if row is None:
            return STOPPED
        sent, dense = row["bytes_sent"], row["dense_bytes"]
        traffic = ""
        if 0 < sent != dense:
            traffic = f" A node sent {units.size(sent)}, {dense / sent:.1f}× less than dense training."
        say(f"Validation loss {row['valid_loss']:.4f}.{traffic} The model is in {args.output / 'model'}")
    return 0


def train(args: argparse.Namespace) -> dict[str, Any] | None:
    """Collective. Returns the last row of metrics, or None if a signal stopped the run."""
    with on_every_rank():
        recipe, config = make_recipe(args), checked_config(args.model)
        _require_room(args.model)
        if (args.output / "model").exists() and not (args.output / "checkpoints").exists():
            raise LowRankError(f"{args.output} holds a finished run. Name another --output, or remove that folder.")
    setup = recipe.setup
    order = zlib.crc32(f"{args.seed} {setup.site}".encode()) if setup.site else args.seed
    corpus = _corpus(args, recipe.sequence_length, order)
    plan = {"the steps": args.steps, "the batch": [recipe.batch_size, recipe.sequence_length, setup.accumulation]}
    every = Intervals(args.log_every, args.eval_every, args.save_every, args.eval_sequences)
    require_agreement(
        plan | {"the text": corpus.fingerprint, "the back end": setup.backend, "intervals": str(every)},
        "Run the same command, on the same text, on every node.",
    )
    with on_every_rank():
        model = _model(args, config, corpus, recipe.sequence_length)
    facts = {"model": args.model, "parameters": sum(param.numel() for param in model.parameters())}
    facts |= {"optimizer": "adamw" if setup.dense else "lowrank", "backend": setup.backend, "dtype": setup.dtype}
    facts |= {"workers": world_size(), "nodes": world_size() // resolve_node_size(setup.settings.get("node_size"))}
    facts |= {"steps": recipe.steps, "batch_size": recipe.batch_size, "settings": setup.settings}
    trainee = prepare(model, setup, recipe.groups_for(model))
    if not setup.dense:
        facts["ranks"] = {name: plan.rank for name, plan in trainee.optimizer.engine.plan.matrices.items()}
    if setup.site:
        vocabulary = json.dumps(load_tokenizer(str(corpus.folder)).get_vocab(), sort_keys=True)
        trainee.optimizer.site.facts["the tokenizer"] = f"{zlib.crc32(vocabulary.encode()):08x}"
        trainee.optimizer.site.last_step = recipe.steps
    say(
        f"Training {facts['parameters']:,} parameters with {facts['optimizer']}, {setup.backend}, {world_size()} "
        "workers"
    )
    row = Loop(trainee, corpus, recipe, every, args.output, model.config).run(facts, args.resume_from)
    if row is None:
        say("Stopped. Run this again to carry on from the last checkpoint.")
    else:
        _export(trainee, model.config, corpus, args.output / "model")
    trainee.close()
    return row


def _require_room(model: str) -> None:
    size, device = 4 * describe_model(model).numel, rank_device()
    room = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if device.type != "cpu":
        room = max(room, torch.get_device_module(device).mem_get_info(device)[1])
    if size > room:
        raise LowRankError(
            f"{model} takes {units.size(size)} until it is sharded, and this machine has {units.size(room)}. Use a "
            "smaller model or a larger machine."
        )


def _corpus(args: argparse.Namespace, length: int, order: int) -> Corpus:
    tokenizer = args.tokenizer
    if not tokenizer and not is_cache(args.text[0]) and Path(args.model, "tokenizer.json").is_file():
        tokenizer = args.model
    root, vocabulary = args.token_cache or args.output.parent / "tokens", args.vocabulary or preset_of(args).vocabulary
    for turn in (True, False):  # One rank of each machine does the work, and the others then find it done.
        with on_every_rank():
            if turn == (os.environ.get("LOCAL_RANK", "0") == "0"):
                folder = cache_tokens(args.text, args.valid, root, tokenizer, vocabulary, args.text_field)
                corpus = Corpus(folder, length, order)
    return corpus


def _model(args: argparse.Namespace, config: Any, corpus: Corpus, length: int) -> Any:
    torch.manual_seed(args.seed)
    config.use_cache = False
    model: nn.Module
    try:
        if args.model.lower() not in models.PRESETS and Path(args.model).is_dir():
            model = models.load_pretrained(args.model, config, rank_device())
        else:
            config.vocab_size, config.eos_token_id = corpus.vocabulary, corpus.end_token
            config.bos_token_id = config.pad_token_id = None
            model = models.build_fresh(config, rank_device())
    except (OSError, ValueError) as error:
        raise LowRankError(
            f"{args.model} must be a causal language model, with safetensors weights. ({error})"
        ) from None
    if corpus.vocabulary > config.vocab_size:
        raise LowRankError(f"The tokenizer has more tokens than {args.model}. Pass the model's own as --tokenizer.")
    if (
        length > (most := getattr(config, "max_position_embeddings", length))
        and args.model.lower() not in models.PRESETS
    ):
        raise LowRankError(f"{args.model} takes at most {most} tokens. Lower --sequence-length.")
    if args.model.lower() not in models.PRESETS and models.sees_later_tokens(model):
        raise LowRankError(
            f"{args.model} sees the tokens that it is to predict, so it would learn only to copy them. Use a causal "
            'model. For one like BERT, set "is_decoder": true in its config.'
        )
    if args.activation_checkpointing:
        model.gradient_checkpointing_enable()  # type: ignore[operator]
    return model.train()


def _export(trainee: Trainee, config: Any, corpus: Corpus, folder: Path) -> None:
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    weights = trainee.weights()
    with on_every_rank():
        if world_rank() == 0:
            logging.disable_progress_bar()
            config.use_cache = True
            with torch.device("meta"):
                frame = AutoModelForCausalLM.from_config(config)
            frame.load_state_dict(weights, assign=True)
            frame.tie_weights()
            with replace_model_folder(folder) as draft:
                frame.save_pretrained(draft)
                load_tokenizer(str(corpus.folder)).save_pretrained(draft)


if __name__ == "__main__":
    from .cli import main

    sys.exit(main(["train", *sys.argv[1:]]))
