"""What local steps know of a script's own optimizer, which steps by itself."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from lowrank_core.rules.adam import Adam
from lowrank_core.rules.muon import Muon
from lowrank_core.rules.rule import Rule

_STOCK_RULES: dict[type[Optimizer], type[Rule]] = {
    torch.optim.AdamW: Adam,
    torch.optim.Adam: Adam,
    torch.optim.Muon: Muon,
}


def rule_like(optimizer: Optimizer) -> Rule | None:
    """Return the rule whose bound holds for this optimizer's steps, if they are known to be those of one."""
    return next((rule() for kind, rule in _STOCK_RULES.items() if type(optimizer) is kind), None)


def momentum_in(group: Mapping[str, Any]) -> float:
    """Return the momentum of a group of any optimizer that names it as torch's do."""
    return float(group["betas"][0] or 0.0) if "betas" in group else float(group.get("momentum") or 0.0)
