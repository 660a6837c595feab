"""The outer step of local training: from the nodes' mean delta to a change of the shared weights."""

from torch import Tensor

OUTER_LR, OUTER_MOMENTUM = 0.8, 0.6
SHORT_MOMENTUM, LONG_MOMENTUM = 0.8, 0.9
"""Up to the first, a node's momentum gets the outer step above. From the second on, it gets the plain mean."""


def outer_step(mean: Tensor, buffer: Tensor, lr: float, momentum: float) -> Tensor:
    """What to subtract from the shared weights, by Nesterov's momentum. Moves `buffer` in place, and uses up `mean`.

    Products and sums are separate operations, because a fused one rounds differently from device to device.
    """
    moved = buffer.to(mean.dtype, copy=True).mul_(momentum).add_(mean)
    buffer.copy_(moved)
    return mean.add_(moved.mul_(momentum)).mul_(lr)


def outer_defaults(node_momentum: float) -> tuple[float, float]:
    """Return the outer rate and momentum. The outer momentum adds to the node's, so it fades out as that grows."""
    share = min(1.0, max(0.0, round((LONG_MOMENTUM - node_momentum) / (LONG_MOMENTUM - SHORT_MOMENTUM), 6)))
    return 1 - share * (1 - OUTER_LR), share * OUTER_MOMENTUM
