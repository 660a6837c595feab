"""lowrank for FSDP2, FSDP1, DDP and a single process: `optimizer = fsdp_lowrank.wrap(model, lr=3e-3)`."""

from lowrank_core import LowRankError
from lowrank_core.comm.groups import keep_launch_order
from lowrank_core.comm.transport import sockets_between_nodes
from lowrank_core.storage.checkpoint import load_checkpoint, save_checkpoint

from .fsdp1 import comm_hook
from .optimizer import wrap
from .takeover import enable

__all__ = ["LowRankError", "comm_hook", "enable", "load_checkpoint", "save_checkpoint", "sockets_between_nodes", "wrap"]

keep_launch_order()
