"""What this package changes in Accelerate and Trainer, if the program has imported them."""

import sys
from typing import Any

from lowrank_core.patches import LIBRARY_PATCHES
from lowrank_core.stats import add_stats


def keep_under_offload(optimizer_class: type) -> None:
    """With offload in the config, Accelerate would swap the optimizer for DeepSpeed's dense CPU Adam."""
    module, name = sys.modules.get("accelerate.accelerator"), "map_pytorch_optim_to_deepspeed"
    if hasattr(module, name) and LIBRARY_PATCHES.is_first(name):

        @LIBRARY_PATCHES.around(module, name)
        def keep(stock: Any, optimizer: Any) -> Any:
            return optimizer if isinstance(optimizer, optimizer_class) else stock(optimizer)


def add_stats_to_trainer_logs() -> None:
    if (module := sys.modules.get("transformers.trainer")) and LIBRARY_PATCHES.is_first("Trainer.log"):

        @LIBRARY_PATCHES.around(module.Trainer, "log")
        def log(stock: Any, trainer: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
            add_stats(logs, trainer.optimizer)
            stock(trainer, logs, *args, **kwargs)
