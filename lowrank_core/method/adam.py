"""Adam's direction, for dense tensors and for cores."""

from torch import Tensor

EXP_AVG, EXP_AVG_SQ = "exp_avg", "exp_avg_sq"
Step = int | Tensor
"""How many updates there have been, with this one. A tensor has a count for each row, where they differ."""


def adam_direction(
    gradient: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: Step,
    betas: tuple[float, float],
    eps: float,
    nesterov: bool,
) -> Tensor:
    """Moves the moments in place. All tensors have one shape."""
    beta1, beta2 = betas
    exp_avg.lerp_(gradient, 1 - beta1)
    exp_avg_sq.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    momentum = exp_avg.lerp(gradient, 1 - beta1) if nesterov else exp_avg
    denominator = (exp_avg_sq / _bias_correction(beta2, step, gradient)).sqrt_().add_(eps)
    return momentum / denominator.mul_(_bias_correction(beta1, step, gradient))


def _bias_correction(beta: float, step: Step, like: Tensor) -> float | Tensor:
    if isinstance(step, Tensor):
        return (1 - beta**step).to(like.dtype).view(-1, *[1] * (like.ndim - 1))
    return 1 - beta**step


def rotate_second_moment(exp_avg_sq: Tensor, overlap: Tensor) -> Tensor:
    """(b, r, r), into a new left basis, entry by entry. What the old basis did not cover gets the mean."""
    weights = overlap.square()
    uncovered = (1 - weights.sum(2, keepdim=True)).clamp_min_(0)
    return (weights @ exp_avg_sq).addcmul_(uncovered, exp_avg_sq.mean(1, keepdim=True))
