"""An ordinary Trainer script that knows nothing of lowrank. docs/start.md launches it."""

from toy import make_data, make_model
from transformers import HfArgumentParser, Trainer, TrainingArguments

(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
Trainer(make_model(), arguments, train_dataset=make_data()).train()
