"""The outer step of local training: from the nodes' mean delta to a change of the shared weights."""

from torch import Tensor


def outer_step(mean: Tensor, buffer: Tensor, lr: float, momentum: float) -> Tensor:
    """What to subtract from the shared weights, by Nesterov's momentum. Moves `buffer` in place, and uses up `mean`.

    Products and sums are separate operations, because a fused one rounds differently from device to device.
    """
    moved = buffer.to(mean.dtype, copy=True).mul_(momentum).add_(mean)
    buffer.copy_(moved)
    return mean.add_(moved.mul_(momentum)).mul_(lr)
