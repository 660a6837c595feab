"""What the arithmetic of tensor cores does to the loss, emulated on CPU."""

import argparse
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lowrank_core import devices
from lowrank_core.engine.workspace import Workspace
from lowrank_core.patches import Patches

from .harness.counting import MATMULS
from .harness.panel import bf16
from .harness.panel.ours import Ours
from .harness.panel.studies import WIDTHS, over_seeds
from .harness.panel.training import train
from .harness.tables import markdown, publish

RUN = replace(WIDTHS[128], contestant="lowrank", rule="eigen", beta1=0.9, nodes=1)
TF32_DROPPED_BITS = 13


class EmulatedTF32(TorchDispatchMode):
    """Cuts the operands of fp32 matmuls to 10 bits of mantissa. Rounding them, as cuBLAS may, would do less harm."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.overloadpacket.__name__ in MATMULS and args[-1].dtype == torch.float32:
            args = (*args[:-2], *map(_cut, args[-2:]))
        return operator(*args, **kwargs or {})


def _cut(operand: Tensor) -> Tensor:
    return (operand.contiguous().view(torch.int32) & -(1 << TF32_DROPPED_BITS)).view(torch.float32)


def tensor_cores(gradient_dtype: torch.dtype) -> Patches:
    """The optimizer computes as on a GPU. The model does not change, so that only the optimizer's rounding is seen."""
    patches = Patches()
    patches.replace(devices, "CPU", devices.ACCELERATOR)

    @patches.around(Workspace, "__init__")
    def with_gradient_dtype(stock: Any, workspace: Workspace, *args: Any) -> None:
        stock(workspace, *args)
        workspace.gradient_dtype = gradient_dtype

    @patches.around(devices, "optimizer_arithmetic")
    def emulating(stock: Any, device: torch.device, tf32: bool) -> AbstractContextManager[Any]:
        stack = ExitStack()
        stack.enter_context(stock(device, tf32))
        if tf32:
            stack.enter_context(EmulatedTF32())
        return stack

    return patches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.txt.gz and valid.txt.gz")
    data, losses = parser.parse_args().data, {}
    torch.set_num_threads(1)
    for label, dtype in (("fp32", None), ("TF32", torch.float32), ("TF32, and bf16 for gradients", torch.bfloat16)):
        with bf16.widened_matmuls(not bf16.has_instructions()), Patches() if dtype is None else tensor_cores(dtype):
            losses[label] = [train(run, Ours, run.workload.corpus(data, run.seed))["loss"] for run in over_seeds(RUN)]
        print(label, losses[label], flush=True)
    rows = [
        {
            "The optimizer's matmuls": label,
            "Validation loss, by seed": ", ".join(f"{loss:.3f}" for loss in by_seed),
            "Against fp32": f"{fmean(by_seed) / fmean(losses['fp32']) - 1:+.2%}",
        }
        for label, by_seed in losses.items()
    ]
    publish("precision", markdown(rows))


if __name__ == "__main__":
    main()
