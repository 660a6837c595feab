"""torchrun --nproc-per-node 2 examples/fsdp_loop.py"""

import os

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler
from toy import make_data, make_model

import fsdp_lowrank

# On a cluster a node is a machine: (nodes, ranks_per_node). Here each rank stands for one.
mesh = init_device_mesh(
    "cuda" if torch.cuda.is_available() else "cpu",
    (int(os.environ["WORLD_SIZE"]), 1),
    mesh_dim_names=("replicate", "shard"),
)
model, data = make_model(), make_data()
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh)

optimizer = fsdp_lowrank.wrap(model, lr=2e-3, max_grad_norm=1.0)
for batch in DataLoader(data, batch_size=8, sampler=DistributedSampler(data)):
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"loss {loss.item():.3f}, {optimizer.stats.saving:.0f}× fewer bytes")
