"""The keys of a parameter group: their defaults, and those that lowrank cannot honour."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import torch

from .choices import class_of
from .errors import LowRankError
from .settings import Settings, check_muon_options, read_settings

GROUP_SETTINGS = ("lr", "betas", "eps", "weight_decay")
ADAMW_OPTIONS = {
    "amsgrad": False,
    "maximize": False,
    "differentiable": False,
    "bias_correction": True,
    "decoupled_weight_decay": True,
}
"""Each has the only value that lowrank can honour."""


def group_defaults(settings: Settings, rule: str | None = None) -> dict[str, Any]:
    """Return the keys that a parameter group has, under the settings' rule or another."""
    defaults = {key: getattr(settings, key) for key in GROUP_SETTINGS}
    defaults |= {"momentum": settings.momentum} if (rule or settings.rule) == "muon" else {}
    return defaults | class_of("rule", rule or settings.rule).options


def check_group(group: Mapping[str, Any], settings: Settings) -> None:
    allowed = (*GROUP_SETTINGS, "rule")
    for key in sorted(group.keys() & {field.name for field in fields(Settings)} - {*allowed, "momentum"}):
        raise LowRankError(
            f"A parameter group sets {key!r}, but only {', '.join(GROUP_SETTINGS)} and rule can differ between groups. "
            "Pass it to the optimizer; the 'dense' patterns choose what is not compressed."
        )
    read_settings({key: value for key, value in group.items() if key in allowed and not torch.is_tensor(value)})
    for key, only in ADAMW_OPTIONS.items():
        if group.get(key, only) != only:
            raise LowRankError(f"lowrank cannot take the place of an AdamW with {key}={group[key]}. Leave it out.")
    if group.get("rule", settings.rule) == "muon":
        check_muon_options(group)
