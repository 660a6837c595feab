"""The step of the rule "adam" alone, beside fused AdamW's, on one CPU core."""

import argparse
import time
from statistics import fmean
from typing import Any

import torch

import fsdp_lowrank
from benchmarks.harness.job import reserve_memory
from benchmarks.harness.tables import markdown, publish
from lowrank_tools import units
from lowrank_tools.planner.step_cost import step_cost
from lowrank_tools.training import models

STEPS = 12


def _step_seconds(params: list[torch.nn.Parameter], optimizer: torch.optim.Optimizer) -> float:
    times = []
    for _ in range(2 + STEPS):
        for param in params:
            param.backward(torch.randn_like(param))
        began = time.perf_counter()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - began)
    return fmean(times[2:])


def measure(name: str) -> dict[str, Any]:
    def build() -> torch.nn.Module:
        with torch.device("meta"):
            model = models.build_llama(models.llama_config(models.PRESETS[name]), 0)
        model = model.to_empty(device="cpu")
        for param in model.parameters():
            torch.nn.init.zeros_(param)
        return model

    params = list(build().parameters())
    adamw = _step_seconds(params, torch.optim.AdamW(params, fused=True))
    del params
    model = build()
    optimizer = fsdp_lowrank.wrap(model, rule="adam")
    seconds, engine = _step_seconds(list(model.parameters()), optimizer), optimizer.engine
    state = [values for fields in engine.strategy.fields().values() for _, values in fields.values()]
    return {
        "parameters": sum(param.numel() for param in model.parameters()),
        "operations": step_cost([shard.info for shard in engine.shards], engine.plan, 1, False).matmul_operations,
        "seconds": seconds,
        "adamw": adamw,
        "state": sum(tensor.nbytes for tensor in state),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["10m", "130m"]
    parser.add_argument("models", nargs="*", default=default, help=f"presets (default: {' '.join(default)})")
    names = parser.parse_args().models
    torch.set_num_threads(1)
    reserve_memory(4 << 30)
    results = {name: measure(name) for name in names}
    first = next(iter(results.values()))
    rows = [
        {
            "Model": name,
            "Step, over fused AdamW's": f"{result['seconds'] / result['adamw']:.1f}×",
            "State": units.size(result["state"]),
            **{
                f"Growth of {key}": f"{result[key] / first[key]:.1f}×"
                for key in ("parameters", "operations", "seconds", "state")
            },
        }
        for name, result in results.items()
    ]
    publish("overhead", markdown(rows))


if __name__ == "__main__":
    main()
