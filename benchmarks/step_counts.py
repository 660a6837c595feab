"""Kernels, collectives, waits and memory traffic of a step on an accelerator, counted with none."""

import argparse
from statistics import fmean

from lowrank_core.planning.budget import make_plan
from lowrank_core.settings import Settings, read_settings
from lowrank_tools import units
from lowrank_tools.commands.plan_flags import add_flags, read_hardware
from lowrank_tools.planner.estimate import Hardware, Workload
from lowrank_tools.planner.shapes import describe_model
from lowrank_tools.planner.step_cost import step_cost

from .harness.counting import Counts, count_steps
from .harness.gpu_step import LAYOUTS
from .harness.large_models import saved_config, with_experts
from .harness.one_rank import stand_in_topology
from .harness.tables import markdown, publish

NODES, NODE_SIZE, TOKENS = 4, 8, 16384
CYCLE = 6
"""Steps in which every basis is refreshed a whole number of times."""


def count(
    model: str, backend: str, nodes: int = NODES, node_size: int = NODE_SIZE, rule: str = Settings.rule
) -> list[Counts]:
    topology = stand_in_topology(nodes, node_size)
    return count_steps(describe_model(model).parameters, backend, topology, CYCLE, rule=rule, max_grad_norm=1.0)


def _row(label: str, model: str, backend: str, rule: str, h100: Hardware) -> dict[str, str]:
    shape, steps = describe_model(model), count(model, backend, rule=rule)
    mean, most = Counts.over(steps, fmean), Counts.over(steps, max)
    plan = make_plan(shape.parameters, read_settings({"rule": rule}), 2)
    planned = h100.step_seconds(step_cost(shape.parameters, plan, NODE_SIZE, rounded_weights=backend == "zero"))
    return {
        "Model": label,
        "Kernels": f"{mean.kernels:,.0f} ({most.kernels:,})",
        "Collectives in the node": f"{mean.node_collectives:.0f} ({most.node_collectives})",
        "Waits of the host": f"{most.host_waits}",
        "Memory traffic": f"{units.size(mean.memory_bytes)} ({units.size(most.memory_bytes)})",
        "Received in the node": units.size(mean.node_bytes),
        "Matmuls": f"{mean.tensor_core_operations / 1e12:.2f} TFLOP",
        "Estimated, over forward and backward": f"{planned / Workload(shape, TOKENS, 2, h100).pass_seconds:.1%}",
    }


def main() -> None:
    add_flags(parser := argparse.ArgumentParser())
    h100 = read_hardware(parser.parse_args(["7b", "--link", "10Gbps"]))
    rows = [_row(f"`{model}`, {label}", model, *how, h100) for model in ("1b", "7b") for label, how in LAYOUTS.items()]
    for experts, rule in ((128, "eigen"), (32, "eigen"), (128, "adam")):
        with saved_config(with_experts(experts)) as model:
            label = f"30B-A3B, {experts} experts, FSDP2" + ", `adam`" * (rule == "adam")
            rows.append(_row(label, str(model), "fsdp2", rule, h100))
    publish("step counts", markdown(rows))


if __name__ == "__main__":
    main()
