"""lowrank for DeepSpeed. Import this, and name "LowRankAdam" or "LowRankMuon" as the optimizer's type in the config."""

from lowrank_core import LowRankError
from lowrank_core.comm.groups import keep_launch_order
from lowrank_core.comm.transport import sockets_between_nodes

from . import _deepspeed, _huggingface, planned_config
from .engine import LowRankEngine
from .optimizer import LowRankAdam

__all__ = ["LowRankAdam", "LowRankError", "sockets_between_nodes"]

keep_launch_order()
_deepspeed.install(LowRankEngine)
planned_config.install()
_huggingface.leave_own_autos()
