"""The optimizer section of a DeepSpeed config, as it was written for Adam or Muon. It needs no DeepSpeed."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

from .errors import LowRankError
from .settings import read_settings

MUON_TYPES = ("muon", "lowrankmuon")
_MUON_DEFAULTS = {"rule": "muon", "betas": (0.9, 0.95), "eps": 1e-10, "weight_decay": 0.0}
_MUON_RATES = {"muon_lr": 0.02, "adam_lr": 3e-4}

# Keys of DeepSpeed's Adam. Those with a value here have no other that lowrank could honour.
_ADAM_KEYS = {
    "torch_adam": None,
    "fp32_optimizer_states": None,
    "adam_w_mode": True,
    "bias_correction": True,
    "amsgrad": False,
}


def check_optimizer_section(section: Mapping[str, Any]) -> None:
    """DeepSpeed ignores a setting that stands beside "params" in its config."""
    if stray := [key for key in section if key not in ("type", "params", "legacy_fusion")]:
        raise LowRankError(
            f'The config\'s optimizer has the key {stray[0]!r}. Put settings inside "params", or remove it.'
        )


def without_adam_keys(given: Mapping[str, Any]) -> dict[str, Any]:
    for key, only in _ADAM_KEYS.items():
        if only is not None and given.get(key, only) != only:
            raise LowRankError(
                f"LowRankAdam works as AdamW does with {key!r} set to {str(only).lower()}. Remove the key."
            )
    return {key: value for key, value in given.items() if key not in _ADAM_KEYS}


def gets_muon(name: str, dimensions: int) -> bool:
    """As DeepSpeed decides it."""
    return dimensions > 1 and not any(word in name.lower() for word in ("embed", "lm_head"))


class MuonParams:
    """The params of DeepSpeed's Muon, with its defaults and its scaling of the rate, and any of lowrank's settings."""

    def __init__(self, params: Mapping[str, Any]) -> None:
        given = without_adam_keys(params)
        given.pop("ns_method", None)  # Two ways to compute the same iteration.
        if given.pop("per_head_muon", False):
            raise LowRankError("lowrank orthogonalises whole matrices, not single heads. Remove 'per_head_muon'.")
        if given.get("rule", "muon") != "muon":
            raise LowRankError(f"The config names Muon, and 'rule' is {given['rule']!r}. Remove 'rule'.")
        rates = {key: given.pop(key, given.get("lr", default)) for key, default in _MUON_RATES.items()}
        self._muon_lr, adam_lr = (read_settings({"lr": rate}).lr for rate in rates.values())
        self.settings = _MUON_DEFAULTS | given | {"lr": adam_lr}

    def groups(self, parameters: Iterable[Any], hidden: Container[Any]) -> list[dict[str, Any]]:
        """Each group is cut into a half for Muon and a half for Adam. Its own options win over the config's."""
        given = list(parameters)
        groups = [each for each in given if isinstance(each, dict)]
        groups.append({"params": [each for each in given if not isinstance(each, dict)]})
        halves = []
        for group in groups:
            trained = [param for param in group["params"] if param.requires_grad]
            muon = {"params": [param for param in trained if param in hidden], "use_muon": True}
            adam = {"params": [param for param in trained if param not in hidden], "use_muon": False}
            halves += [{"lr": self._muon_lr, "adjust_lr_fn": "original"} | group | muon, group | adam]
        return [half for half in halves if half["params"]]
