"""torchrun --nproc-per-node 2 examples/trainer_fsdp.py

On CPU, Trainer puts DDP in the place of FSDP. lowrank works with either.
"""

import torch
from toy import make_data, make_model
from transformers import Trainer, TrainingArguments

import fsdp_lowrank

fsdp_lowrank.enable()

arguments = TrainingArguments(
    "runs/trainer-fsdp",
    fsdp=True,
    learning_rate=2e-3,
    num_train_epochs=1,
    logging_steps=10,
    use_cpu=not torch.cuda.is_available(),
)
Trainer(make_model(), arguments, train_dataset=make_data()).train()
