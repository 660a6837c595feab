"""The runs whose checkpoints the archives in `checkpoints/` hold. Only public names are used.

Each was saved on two nodes of two ranks, after `SAVED_AT` steps, by every route, with the losses of its next steps in
`losses.json`. They are never made again. Version 1 has `SETTINGS`, and each matrix had a refresh clock of its own
there, as a 7B model's had. Version 2 has `LOCAL_STEPS`, with two syncs in flight.
"""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fsdp_lowrank

SAVED_AT, NEXT_STEPS = 18, 6
SETTINGS = {"lr": 0.01, "rank": 3, "compress": ["weight"], "node_size": 2}
LOCAL_STEPS = {"lr": 0.01, "local_steps": 4, "rule": "muon", "node_size": 2}
ROUTES = ("save_checkpoint", "distributed_checkpoint", "state_dict", "deepspeed")


class Deep(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.head = torch.nn.Embedding(11, 9), torch.nn.Linear(9, 11)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(9, 9, bias=False) for _ in range(11))

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = hidden + layer(hidden).tanh()
        return torch.nn.functional.cross_entropy(self.head(hidden).float(), (3 * tokens + 1) % 11)


class StoredRun:
    def __init__(self, route, seed, settings=SETTINGS):
        self.route, self.model = route, Deep(seed)
        if route == "deepspeed":
            import deepspeed

            import ds_lowrank  # noqa: F401

            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
            config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}
            config["optimizer"] = {"type": "LowRankAdam", "params": settings}
            self.model, self.optimizer, _, _ = deepspeed.initialize(model=self.model, config=config)
            return
        if route == "distributed_checkpoint":
            fully_shard(self.model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
        self.optimizer = fsdp_lowrank.wrap(self.model, **settings)

    def train(self, steps):
        losses = []
        for step in steps:
            generator = torch.Generator().manual_seed(4 * step + dist.get_rank())
            loss = self.model(torch.randint(11, (64,), generator=generator))
            losses.append(loss.item())
            if self.route == "deepspeed":
                self.model.backward(loss)
                self.model.step()
            else:
                loss.backward()
                self.optimizer.step()
        return losses

    def load(self, folder):
        if self.route == "deepspeed":
            self.model.load_checkpoint(folder)
        elif self.route == "save_checkpoint":
            fsdp_lowrank.load_checkpoint(folder, self.optimizer)
        elif self.route == "state_dict":
            model, optimizer = torch.load(folder / f"{dist.get_rank()}.pt", weights_only=True)
            self.model.load_state_dict(model)
            self.optimizer.load_state_dict(optimizer)
        else:
            state = dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer)))
            dcp.load(state, checkpoint_id=folder)
            set_state_dict(
                self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )


SCRIPTS_OPTIMIZERS = {
    "AdamW": lambda model: [torch.optim.AdamW(model.parameters(), lr=0.01)],
    "SGD": lambda model: [torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)],
    "Muon and AdamW": lambda model: [
        torch.optim.Muon(model.layers.parameters(), lr=0.02),
        torch.optim.AdamW([*model.embedding.parameters(), *model.head.parameters()], lr=0.01),
    ],
}
SCRIPTS = [(name, route) for name in SCRIPTS_OPTIMIZERS for route in ("state_dict", "distributed_checkpoint")]
SCRIPTS += [("sharded across nodes", "state_dict")]


class StoredScript(StoredRun):
    """A script under `enable`, saved by version 2. All have local steps but the one that is sharded across nodes."""

    def __init__(self, name, route, seed):
        self.route, self.model, is_flat = route, Deep(seed), name not in SCRIPTS_OPTIMIZERS
        if is_flat or route == "distributed_checkpoint":
            shape, names = ((4,), ("shard",)) if is_flat else ((2, 2), ("replicate", "shard"))
            fully_shard(self.model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=names))
        settings = {"rank": 3, "compress": ["weight"]} if is_flat else {"local_steps": 4}
        self.block = fsdp_lowrank.enable(node_size=2, **settings)
        self.optimizers = SCRIPTS_OPTIMIZERS["AdamW" if is_flat else name](self.model)
        self.optimizer = self

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()
        self.model.zero_grad()

    def load(self, folder):
        if self.route == "distributed_checkpoint":
            state = dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizers)))
            dcp.load(state, checkpoint_id=folder)
            set_state_dict(
                self.model, self.optimizers, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )
            return
        weights, *states = torch.load(folder / f"{dist.get_rank()}.pt", weights_only=True)
        for param, weight in zip(self.model.parameters(), weights):
            getattr(param.detach(), "to_local", param.detach)().copy_(weight)
        for optimizer, state in zip(self.optimizers, states):
            optimizer.load_state_dict(state)
