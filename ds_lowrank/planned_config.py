"""Lets a config that `lowrank plan` has written for Trainer run in a script that fills in no "auto"."""

import os
from pathlib import Path
from typing import Any

import hjson
from deepspeed import DeepSpeedConfig

from lowrank_core.deepspeed_config import PLANNED, with_planned_values
from lowrank_core.patches import Patches


def install() -> None:
    @Patches().around(DeepSpeedConfig, "__init__")
    def read_config(stock: Any, self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, _with_planned_values(config), *args, **kwargs)


def _with_planned_values(config: Any) -> Any:
    """A config is a dict, a file's name or base64. One that lowrank has not written is passed on as it is."""
    if not isinstance(config, dict) and os.path.isfile(config):
        text = Path(config).read_text(encoding="utf-8", errors="replace")
        config = hjson.loads(text) if PLANNED in text else config
    return with_planned_values(config) if isinstance(config, dict) else config
