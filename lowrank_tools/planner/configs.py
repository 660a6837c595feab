"""What a user's DeepSpeed config says about a run, and the config that the planner writes in its place."""

import copy
from typing import Any

from lowrank_core import LowRankError
from lowrank_core.deepspeed_config import MUON_NAME, NAME, PLANNED, lookup, refused_keys, with_planned_values
from lowrank_core.deepspeed_params import MUON_TYPES, MuonParams, without_adam_keys
from lowrank_core.groups import GROUP_SETTINGS
from lowrank_core.settings import Settings
from lowrank_tools.training.config_file import section, without_auto
from lowrank_tools.training.models import PRESETS

from .choice import Choice

MICRO_BATCH, ACCUMULATION, BATCH = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size"
RATE_AT_WIDTH = PRESETS["7b"].lr, PRESETS["7b"].width
"""Other models start from this rate, times the square root of how much narrower they are."""
MUON_RATE = 2
"""As a multiple of AdamW's."""
LOCAL_BETA1, LOCAL_BETA2 = {"adam": 0.8, "muon": 0.5}, 0.95
"""The second is for the whole batch. A node sees its share, and so gets a longer one."""
TRAINERS_NAMES = {
    MICRO_BATCH: ["per_device_train_batch_size"],
    ACCUMULATION: ["gradient_accumulation_steps"],
    "gradient_clipping": ["max_grad_norm"],
    "bf16.enabled": ["bf16"],
    "fp16.enabled": ["fp16"],
    "optimizer.params.lr": ["learning_rate"],
    "optimizer.params.betas": ["adam_beta1", "adam_beta2"],
    "optimizer.params.eps": ["adam_epsilon"],
    "optimizer.params.weight_decay": ["weight_decay"],
}
"""What Trainer fills in where a config has "auto". It refuses a number there that differs from its own."""
_NEW_CONFIG = {"gradient_clipping": 1.0, "bf16": {"enabled": False}}
_ADAM_TYPES = ("none", "adam", "adamw", NAME.lower())


class UsersConfig:
    def __init__(self, config: dict[str, Any], overrides: dict[str, Any]) -> None:
        self._was_planned = list(section(config, PLANNED))
        self._overrides, config = overrides, with_planned_values(config)
        self._config, optimizer = config, section(config, "optimizer")
        kind, params = str(optimizer.get("type")).lower(), section(optimizer, "params")
        self.notes: list[str] = []
        """What the new config does otherwise than this one."""
        self.kind = MUON_NAME if kind in MUON_TYPES else NAME
        if kind in (*MUON_TYPES, NAME.lower()):
            self._params = without_adam_keys(params) | overrides
        else:
            self._params = {key: value for key, value in params.items() if key in GROUP_SETTINGS} | overrides
        if kind not in (*MUON_TYPES, *_ADAM_TYPES):
            self.notes.append(f"{NAME} takes the place of {optimizer['type']}. Check that the rate suits AdamW.")

    @property
    def settings(self) -> dict[str, Any]:
        params = without_auto(self._params)
        settings = MuonParams(params).settings if self.kind == MUON_NAME else params
        offloads = lookup(self._config, "zero_optimization.offload_optimizer.device") == "cpu"
        offloads = offloads or lookup(self._config, "zero_optimization.cpu_offload") is True
        return settings | ({"offload": True} if offloads else {})

    @property
    def dtype(self) -> str | None:
        """None if it leaves that to the script."""
        flags = {name: lookup(self._config, f"{name}.enabled") for name in ("bf16", "fp16")}
        if enabled := [name for name, flag in flags.items() if flag is True]:
            return enabled[0]
        return "fp32" if self._config and "auto" not in flags.values() else None

    def batch(self, devices: int) -> tuple[int | None, int | None]:
        """Sequences in a micro-batch, and those of a device in a step, if it says."""
        micro, accumulation, total = (self._count(key) for key in (MICRO_BATCH, ACCUMULATION, BATCH))
        if micro and accumulation:
            return micro, micro * accumulation
        if total:
            sequences = max(1, total // devices)
            return micro or max(1, sequences // (accumulation or 1)), sequences
        return micro, micro if self._config.get(ACCUMULATION) != "auto" else None

    def rewritten(self, choice: Choice, dtype: str) -> dict[str, Any]:
        config, work = copy.deepcopy(self._config or _NEW_CONFIG), choice.work
        for path, value, _ in refused_keys(config):
            self._remove(config, path, f"{path} is {value!r}, which lowrank refuses, and is left out.")
        if lookup(config, "zero_optimization.zero_hpz_partition_size") not in (None, 1, work.hardware.node_size):
            self._remove(config, "zero_optimization.zero_hpz_partition_size", "Weights are partitioned in each node.")
        config["optimizer"] = {
            "type": self.kind,
            "params": self._starting_point(choice) | self._params | choice.settings,
        }
        config["zero_optimization"] = zero = section(config, "zero_optimization") | {"stage": choice.stage}
        if choice.stage == 3:
            zero.setdefault("stage3_gather_16bit_weights_on_model_save", True)
        if self.dtype != dtype and not (self._config and self.dtype is None):
            config |= {name: section(config, name) | {"enabled": False} for name in ("bf16", "fp16") if name in config}
            config |= {dtype: section(config, dtype) | {"enabled": True}} if dtype != "fp32" else {}
        batch = {MICRO_BATCH: work.micro_batch, ACCUMULATION: work.accumulation}
        batch[BATCH] = work.micro_batch * work.accumulation * work.hardware.devices
        for key, value in batch.items():
            if self._count(key) not in (None, value):
                self.notes.append(f"{key} is now {value}, as planned.")
            if config.get(key) != "auto" and key != BATCH:
                config[key] = value
        if self._count(BATCH):
            config[BATCH] = batch[BATCH]
        if work.hardware.are_sites:  # Each site would have another.
            config.pop(BATCH, None)
        return config

    def for_any_script(self, rewritten: dict[str, Any]) -> dict[str, Any]:
        """Leave to Trainer what the planner has added. The values hold in scripts that fill in no "auto"."""
        config, planned = copy.deepcopy(rewritten), {}
        for path in TRAINERS_NAMES:
            parent, _, key = path.rpartition(".")
            is_users = key in self._overrides or (
                lookup(self._config, path) is not None and path not in self._was_planned
            )
            if not is_users and lookup(config, path) not in (None, "auto"):
                holder = lookup(config, parent) if parent else config
                planned[path], holder[key] = holder[key], "auto"
        return config | ({PLANNED: planned} if planned else {})

    def _starting_point(self, choice: Choice) -> dict[str, Any]:
        """Hyperparameters for a config that has none."""
        if self.kind == MUON_NAME:
            return {}
        shape, settings = choice.work.shape, self.settings | choice.settings
        rule, (rate, width) = settings.get("rule", "adam"), RATE_AT_WIDTH
        preset = PRESETS.get(shape.name.lower())
        lr = (preset.lr if preset else rate * (width / shape.width) ** 0.5) * (MUON_RATE if rule == "muon" else 1)
        start: dict[str, Any] = {"lr": float(f"{lr:.2g}")}
        if self._config and "optimizer" not in self._config:
            self.notes.append("The config now names the optimizer, so the script must pass none of its own.")
            start["lr"] = "auto" if "auto" in self._config.values() else start["lr"]
        if "lr" not in self._params and start["lr"] != "auto":
            self.notes.append(f"The rate of {start['lr']:g} is a starting point. Tune it, and add a schedule.")
        if not self._config:
            start |= {"betas": list(Settings.betas), "eps": Settings.eps, "weight_decay": Settings.weight_decay}
        if settings.get("local_steps"):
            start["betas"] = [LOCAL_BETA1[rule], min(0.999, round(LOCAL_BETA2 ** (1 / choice.work.hardware.nodes), 3))]
        return start

    def _count(self, key: str) -> int | None:
        if (value := self._config.get(key, "auto")) == "auto":
            return None
        if not isinstance(value, int | float) or not 1 <= value <= 10**9 or value % 1:
            raise LowRankError(f"{key} in the config is {value!r}. It must be a whole number, from 1 to a billion.")
        return int(value)

    def _remove(self, config: dict[str, Any], path: str, note: str) -> None:
        parent, _, key = path.rpartition(".")
        del (lookup(config, parent) if parent else config)[key]
        self.notes.append(note)


def trainers_arguments(config: dict[str, Any]) -> dict[str, Any]:
    """Return the `TrainingArguments` with which Trainer runs a config as it was planned."""
    arguments: dict[str, Any] = {}
    for path, names in TRAINERS_NAMES.items():
        if (value := lookup(config, path)) not in (None, "auto", False):
            arguments |= zip(names, value if isinstance(value, list) else [value])
    return arguments
