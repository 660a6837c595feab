"""Tables from `lowrank plan`: the TSR-Adam paper's models, and large ones on many nodes. They are arithmetic."""

import argparse
import io
import tempfile
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any

from benchmarks.harness.large_models import LLAMA_70B, QWEN3_30B_A3B, saved_config
from benchmarks.harness.tables import markdown, publish
from lowrank_core.settings import read_settings
from lowrank_tools import units
from lowrank_tools.cli import main as lowrank
from lowrank_tools.commands import plan
from lowrank_tools.planner.bill import HOURS_A_MONTH

# arXiv 2602.08007, Table 3: rank, embedding rank, and GB a step of AdamW, of TSR-Adam, and at its peak.
PAPER = {
    "60m": (256, 64, 0.17, 0.020, 0.10),
    "130m": (384, 96, 0.44, 0.058, 0.31),
    "350m": (384, 128, 1.34, 0.11, 0.79),
    "1b": (512, 256, 5.09, 0.21, 2.05),
}
DEFAULTS = "--set preset=default --set rule=eigen"
"""With these, the planner chooses nothing."""


def predict(model: object, flags: str) -> dict[str, Any]:
    parser = argparse.ArgumentParser()
    plan.add_arguments(parser)
    return plan.predict(parser.parse_args([str(model), *flags.split()]))


def beside_the_paper() -> str:
    rows = []
    for model, (rank, embedding_rank, adamw, average, peak) in PAPER.items():
        recipe = f"--set preset=tsr-adam --set rank={rank} --set embedding_rank={embedding_rank} --set wire_bits=32"
        theirs, ours = (predict(model, f"--link 1Gbps --dtype fp32 {flags}") for flags in (recipe, DEFAULTS))
        rows.append(
            {
                "Model": model,
                "AdamW": f"{adamw} / {4 * theirs['parameters'] / 1e9:.2f}",
                "TSR-Adam": f"{average:.3f} / {theirs['lowrank']['bytes_a_step'] / 1e9:.3f}",
                "Its peak": f"{peak:.2f} / {theirs['lowrank']['peak_bytes'] / 1e9:.2f}",
                "lowrank's defaults": f"{ours['lowrank']['bytes_a_step'] / 1e9:.3f}",
                "Their peak": f"{ours['lowrank']['peak_bytes'] / 1e9:.3f}",
            }
        )
    return markdown(rows)


def on_many_nodes(large: Path) -> str:
    rows = []
    for label, model, memory in (("7B", "7b", "80GB"), ("70B", large, "80GB"), ("70B", large, "141GB")):
        for nodes in (2, 16, 256):
            row = {"Model, device": f"{label}, {memory}", "Nodes": str(nodes)}
            for link in (1, 10, 100):
                result = predict(model, f"--nodes {nodes} --link {link}Gbps --device-memory {memory}")
                ours, dense = result["lowrank"], result["dense"]
                times = (f"{side['step_seconds']:,.1f}" if side["fits"] else "does not fit" for side in (ours, dense))
                local = ", local" * ("local_steps" in ours["settings"])
                row[f"{link} Gbit/s"] = " / ".join(times) + f" ({ours['bits']:.2f}{local})"
            offload = ", offload" * ("offload" in ours["settings"])
            row["lowrank's memory at 100"] = f"{units.size(ours['memory'])}, stage {ours['stage']}{offload}"
            rows.append(row | {"AdamW sharded over": "all nodes" if dense["sharded_across_nodes"] else "a node"})
    return markdown(rows)


def on_two_islands(large: Path, mixture: Path) -> str:
    rows = []
    for label, model, machines, degree in (("30B-A3B", mixture, 2, 8), ("70B", large, 4, 1)):
        for link in (10, 100):
            cluster = f"--nodes {2 * machines} --islands 2 --expert-parallel {degree} --link {link}Gbps"
            result = predict(model, f"{cluster} --round-trip 10ms")
            ours, dense = result["lowrank"], result["dense"]
            local_steps = ours["settings"].get("local_steps")
            rule = read_settings(ours["settings"]).rule
            rows.append(
                {
                    "Model": label + f", experts over {degree} devices" * (degree > 1),
                    "An island": f"{machines} × 8",
                    "Link": f"{link} Gbit/s",
                    "Chosen": f"{ours['bits']:.2f} bits, `{rule}`" + f", {local_steps} local steps" * bool(local_steps),
                    "Memory a device": units.size(ours["memory"]),
                    "Step": units.duration(ours["step_seconds"]),
                    "AdamW's step": units.duration(dense["step_seconds"]) if dense["fits"] else "does not fit",
                }
            )
    return markdown(rows)


def store_bills(large: Path) -> str:
    rows = []
    for label, model, sites, devices, link in (("7B", "7b", 4, 8, 1), ("70B", large, 16, 32, 10)):
        for bits in (0.06, 0.22):
            cluster = f"--nodes {sites} --devices-per-node {devices} --link {link}Gbps --round-trip 100ms"
            settings = f"--set store=s3://bucket/run --set bits={bits} --set local_steps=10 --set rule=adam"
            result = predict(model, f"{cluster} --device-price 2 {settings}")
            store, ours = result["store"], result["lowrank"]
            assert ours["fits"]
            month, rest = HOURS_A_MONTH / store["hours"], store["requests_cost"] + store["storage_cost"]
            row = {"Run": f"{label} on {sites} sites of {devices}, {link} Gbit/s", "Bits": str(bits)}
            row |= {
                "A step": units.duration(ours["step_seconds"]),
                "A site's GB an hour": f"{store['downloaded'] / 1e9:,.0f}",
            }
            costs = {
                "Devices": ours["compute_cost"],
                "Store, free egress": rest,
                "At $0.09 a GB": rest + store["egress_cost"],
            }
            rows.append(row | {name: f"${round(cost * month, -2):,.0f}" for name, cost in costs.items()})
    return markdown(rows)


def first_plan() -> str:
    """Return what the first command of docs/start.md prints."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder), redirect_stdout(io.StringIO()) as printed:
        lowrank(["plan", "7b", "--link", "10Gbps", "--batch", "1M", "--write-config", "ds.json"])
    return f"```text\n{printed.getvalue()}```\n"


def main() -> None:
    publish("start: plan", first_plan())
    publish("paper", beside_the_paper())
    with saved_config(LLAMA_70B) as large, saved_config(QWEN3_30B_A3B) as mixture:
        publish("projections", on_many_nodes(large))
        publish("islands", on_two_islands(large, mixture))
        publish("sites: bills", store_bills(large))


if __name__ == "__main__":
    main()
