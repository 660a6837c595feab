"""What this package changes in Accelerate."""

import importlib.util
import sys
from typing import Any

from lowrank_core.deepspeed_config import PLANNED
from lowrank_core.patches import LIBRARY_PATCHES, Patches


def leave_own_autos() -> None:
    """Accelerate refuses each "auto" that it cannot fill in. It does so before any optimizer is made."""
    if importlib.util.find_spec("accelerate") is None:
        return
    from accelerate.utils import DeepSpeedPlugin

    @Patches().around(DeepSpeedPlugin, "fill_match")
    def fill_match(stock: Any, plugin: Any, ds_key_long: str, *args: Any, **known: Any) -> None:
        ours = ("optimizer.params.bits", *plugin.hf_ds_config.config.get(PLANNED, ()))
        if ds_key_long in known or ds_key_long not in ours:
            stock(plugin, ds_key_long, *args, **known)


def keep_under_offload(optimizer_class: type) -> None:
    """With offload in the config, Accelerate would swap the optimizer for DeepSpeed's dense CPU Adam."""
    module, name = sys.modules.get("accelerate.accelerator"), "map_pytorch_optim_to_deepspeed"
    if hasattr(module, name) and LIBRARY_PATCHES.is_first(name):

        @LIBRARY_PATCHES.around(module, name)
        def keep(stock: Any, optimizer: Any) -> Any:
            return optimizer if isinstance(optimizer, optimizer_class) else stock(optimizer)
