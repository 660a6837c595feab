"""bf16 matmuls at the speed of fp32 ones, on processors that have no instructions for them."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lowrank_core.devices import multiplies_bf16

MATMULS = ("mm", "bmm", "addmm")


def has_instructions() -> bool:
    return multiplies_bf16(torch.device("cpu"))


@contextmanager
def widened_matmuls(is_enabled: bool = True) -> Iterator[None]:
    """bf16 operands are multiplied and summed in fp32, and the sum is rounded to bf16.

    The instructions do the same, so only the order of the sum differs. Compiled code finds these kernels too.
    """
    library = torch.library.Library("aten", "IMPL")  # Its kernels last as long as it does.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        for name in MATMULS if is_enabled else ():
            for overload in (name, f"{name}.out"):
                library.impl(overload, _widened(overload), "CPU", with_keyset=True)
    yield


def _widened(overload: str) -> Callable[..., Tensor]:
    stock = torch.library.get_kernel(f"aten::{overload}", "CPU")

    def kernel(keys: Any, *operands: Tensor, **options: Any) -> Tensor:
        if operands[0].dtype != torch.bfloat16:
            return stock.call_boxed(keys, *operands, **options)
        out = options.pop("out", None)
        product = _in_fp32(*operands, **options)
        return product.bfloat16() if out is None else out.copy_(product)

    return kernel


def _in_fp32(*operands: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """Through NumPy, whose BLAS makes wide products, such as logits, at least twice as fast on AMD's processors."""
    *bias, left, right = (operand.detach().float() for operand in operands)
    product = torch.from_numpy(left.numpy() @ right.numpy())
    return torch.add(beta * bias[0], product, alpha=alpha, out=product) if bias else product
