"""TRL's trainers under DeepSpeed. `variant` is METHOD-zeroSTAGE."""

import common
import torch.distributed as dist
import trl
from datasets import Dataset
from transformers import TrainerCallback

args = common.arguments()
method, stage = args.variant.split("-zero")
start = args.folder.parent / "start"
if dist.get_rank() == 0 and not start.exists():
    common.llama().save_pretrained(start)
    common.tokenizer().save_pretrained(start)
dist.barrier()


class Record(TrainerCallback):
    def on_log(self, arguments, state, control, logs, **more):
        if "loss" in logs:
            # GRPO's loss is about zero by design, so its progress shows in the reward.
            loss = 1 - logs["reward"] if method == "grpo" else logs["loss"]
            common.record(args.folder, state.global_step, loss, logs["grad_norm"])


def share_of_letters(completions, **more):
    return [sum(character.isascii() and character.isalpha() for character in text) / 4 for text in completions]


zero = {"stage": int(stage), "reduce_bucket_size": 500_000, "stage3_gather_16bit_weights_on_model_save": True}
automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
options = {
    "output_dir": str(args.folder),
    "deepspeed": dict.fromkeys(automatic, "auto") | {"zero_optimization": zero},
    "max_steps": common.STEPS,
    "save_steps": common.SAVED_AT,
    "learning_rate": common.RATE / (10 if method == "dpo" else 1),
    "per_device_train_batch_size": 8,
    "logging_steps": 1,
    **dict.fromkeys(("use_cpu", "disable_tqdm"), True),
    "bf16": False,
}
texts = [common.TEXT[start : start + 24] for start in range(0, 12_000, 24)]
if method == "sft":
    trainer = trl.SFTTrainer(str(start), trl.SFTConfig(**options), train_dataset=Dataset.from_dict({"text": texts}))
elif method == "dpo":
    pairs = [{"prompt": text[:8], "chosen": text[8:], "rejected": text[8:].upper()} for text in texts]
    trainer = trl.DPOTrainer(str(start), args=trl.DPOConfig(**options), train_dataset=Dataset.from_list(pairs))
else:
    config = trl.GRPOConfig(num_generations=4, max_completion_length=4, **options)
    prompts = Dataset.from_dict({"prompt": [text[:8] for text in texts]})
    trainer = trl.GRPOTrainer(str(start), share_of_letters, config, train_dataset=prompts)
trainer.add_callback(Record())
trainer.train(args.resume and str(args.resume / f"checkpoint-{common.SAVED_AT}"))
