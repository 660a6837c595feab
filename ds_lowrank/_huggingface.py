"""What this package changes in Accelerate, if the program has imported it."""

import sys
from typing import Any

from lowrank_core.patches import LIBRARY_PATCHES


def keep_under_offload(optimizer_class: type) -> None:
    """With offload in the config, Accelerate would swap the optimizer for DeepSpeed's dense CPU Adam."""
    module, name = sys.modules.get("accelerate.accelerator"), "map_pytorch_optim_to_deepspeed"
    if hasattr(module, name) and LIBRARY_PATCHES.is_first(name):

        @LIBRARY_PATCHES.around(module, name)
        def keep(stock: Any, optimizer: Any) -> Any:
            return optimizer if isinstance(optimizer, optimizer_class) else stock(optimizer)
