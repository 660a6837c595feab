"""Lightning's Trainer, with DDP or DeepSpeed."""

import os

import common
import deepspeed
import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict

args = common.arguments()


class Model(lightning.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.save_hyperparameters()
        self.llama = common.llama()

    def training_step(self, batch, index):
        tokens = common.windows(common.STEPS * 16).view(common.STEPS, self.trainer.world_size, -1, 32)
        mine = tokens[self.global_step, self.global_rank]
        loss = self.llama(mine, labels=mine).loss
        common.record(args.folder, self.global_step + 1, loss.item())
        return loss

    def validation_step(self, batch, index):
        common.keep_weights(args.folder, "validated", self)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.rate)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=3)
        return [optimizer], [{"scheduler": warm_up, "interval": "step"}]


class DeepSpeedOnCpu(DeepSpeedStrategy):
    """Lightning's own insists on a GPU."""

    setup_environment = DDPStrategy.setup_environment

    def setup_distributed(self):
        self.set_world_ranks()
        deepspeed.init_distributed("gloo")

    def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
        return deepspeed.initialize(config=self.config, model=model, optimizer=optimizer, lr_scheduler=lr_scheduler)[:2]


nodes = 2
os.environ["TORCHELASTIC_RUN_ID"] = "test"
options = {"cluster_environment": TorchElasticEnvironment(), "process_group_backend": "gloo"}
if args.variant == "ddp":
    strategy = DDPStrategy(**options)
else:
    buckets = dict.fromkeys(("allgather_bucket_size", "reduce_bucket_size"), 500_000)
    strategy = DeepSpeedOnCpu(stage=int(args.variant[-1]), logging_batch_size_per_gpu=1, **buckets, **options)
trainer = lightning.Trainer(
    accelerator="cpu",
    num_nodes=nodes,
    devices=dist.get_world_size() // nodes,
    strategy=strategy,
    max_steps=common.STEPS,
    gradient_clip_val=1.0,
    callbacks=[ModelCheckpoint(args.folder, "saved", every_n_train_steps=common.SAVED_AT)],
    val_check_interval=common.SAVED_AT,
    num_sanity_val_steps=0,
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(model := Model(common.RATE), range(100), range(1), ckpt_path=args.resume and args.resume / "saved.ckpt")
common.keep_weights(args.folder, "ended", model)
if args.variant != "ddp" and not args.resume and trainer.is_global_zero:
    whole = convert_zero_checkpoint_to_fp32_state_dict(args.folder / "saved.ckpt", args.folder / "whole.pt")
    assert whole["global_step"] == common.SAVED_AT and Model.load_from_checkpoint(args.folder / "whole.pt")
