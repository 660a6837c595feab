"""Every private name of torchtitan's that this package uses. tests/test_private_names.py watches them."""

import sys
from collections.abc import Callable
from typing import Any

from torch.distributed.tensor import Replicate

from lowrank_core.patches import LIBRARY_PATCHES


def mend_export_of_experts() -> None:
    """Release 0.2.2 asks every placement of a stack of experts for its dimension, and a hybrid mesh has one with none.

    That breaks the export to Hugging Face's format, and the import from it.
    """
    adapter = getattr(sys.modules.get("torchtitan.models.utils"), "MoEStateDictAdapter", None)
    if not hasattr(adapter, "_caculate_indices_from_placements") or not LIBRARY_PATCHES.is_first(adapter):
        return

    @LIBRARY_PATCHES.around(adapter, "_caculate_indices_from_placements")
    def indices(stock: Callable[..., Any], self: Any, dtensor_placements: Any, **others: Any) -> Any:
        placements = [_NoDimension() if isinstance(each, Replicate) else each for each in dtensor_placements]
        return stock(self, dtensor_placements=placements, **others)


class _NoDimension:
    dim = None
