"""Kernels, collectives, waits and memory traffic of a step on an accelerator, counted with none."""

import argparse
from statistics import fmean

from lowrank_core.planning.budget import make_plan
from lowrank_core.settings import Settings, read_settings
from lowrank_tools import units
from lowrank_tools.commands import plan as planner
from lowrank_tools.planner.estimate import Workload
from lowrank_tools.planner.shapes import describe_model
from lowrank_tools.planner.step_cost import step_cost

from .harness.counting import Counts, count_steps
from .harness.gpu_step import LAYOUTS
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


def main() -> None:
    parser, rows = argparse.ArgumentParser(), []
    planner.add_arguments(parser)
    h100 = planner.read_hardware(parser.parse_args(["7b", "--link", "10Gbps"]))
    for model in ("1b", "7b"):
        shape = describe_model(model)
        work = Workload(shape, TOKENS, 2, h100)
        for label, (backend, rule) in LAYOUTS.items():
            plan = make_plan(shape.parameters, read_settings({"rule": rule}), 2)
            steps = count(model, backend, rule=rule)
            mean, most = Counts.over(steps, fmean), Counts.over(steps, max)
            planned = step_cost(shape.parameters, plan, NODE_SIZE, rounded_weights=backend == "zero")
            rows.append(
                {
                    "Model": f"`{model}`, {label}",
                    "Kernels": f"{mean.kernels:,.0f} ({most.kernels:,})",
                    "Collectives in the node": f"{mean.node_collectives:.0f} ({most.node_collectives})",
                    "Waits of the host": f"{most.host_waits}",
                    "Memory traffic": f"{units.size(mean.memory_bytes)} ({units.size(most.memory_bytes)})",
                    "Received in the node": units.size(mean.node_bytes),
                    "Matmuls": f"{mean.tensor_core_operations / 1e12:.2f} TFLOP",
                    "Estimated, over forward and backward": f"{h100.step_seconds(planned) / work.pass_seconds:.1%}",
                }
            )
    publish("step counts", markdown(rows))


if __name__ == "__main__":
    main()
