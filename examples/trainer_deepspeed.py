"""deepspeed --num_accelerators 2 examples/trainer_deepspeed.py"""

import torch
from toy import make_data, make_model
from transformers import Trainer, TrainingArguments

import ds_lowrank  # noqa: F401

arguments = TrainingArguments(
    "runs/trainer-deepspeed",
    deepspeed="configs/zero2-trainer.json",
    learning_rate=2e-3,
    num_train_epochs=1,
    logging_steps=10,
    use_cpu=not torch.cuda.is_available(),
)
Trainer(make_model(), arguments, train_dataset=make_data()).train()
