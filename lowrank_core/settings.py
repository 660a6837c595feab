"""Every setting, with its default and its check. The names are the same on every back end."""

import difflib
import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from .choices import CHOICES
from .errors import LowRankError

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    # arXiv 2602.08007. Its own refresh is in strategies/every_step/published.py.
    "tsr-adam": {
        "refresh_every": 100,
        "embedding_refresh_every": 2,
        "scale": 0.75,
        "embedding_scale": 0.75,
        "residual": False,
        "equalize": False,
        "wire_bits": 16,
    },
}
AUTO = "auto"
AUTO_BITS, AUTO_BITS_A_SYNC = 1.07, 2.4
"""The most that "auto" sends by default: the default budget, or with local steps whole deltas at 2 bits."""
LOCAL_MOMENTUM = 0.8
"""Muon's default with local steps, where the outer momentum supplies the rest."""
MOST_LOCAL_STEPS = 1000
EVERY_STEP = {"local_steps": 1, "outer_lr": 1.0, "outer_momentum": 0.0}
"""What sites do without local steps: they average their deltas after every step."""
FIXED_AT_SITES = (
    "The sites of a run have one budget for as long as they meet in one store. To change it, stop them all, and start "
    "each from its checkpoint with the new 'bits' and a new 'store'."
)
_OF_SITES = ("site", "founder", "site_timeout", "site_tokens")
_OF_THE_LIGHTHOUSE = ("lighthouse", "site_address", "site_streams")
_OF_LOCAL_STEPS = ("sync_delay", "outer_lr", "outer_momentum")
_OF_CORES = (
    *("rank", "embedding_rank", "refresh_every", "embedding_refresh_every"),
    *("scale", "embedding_scale", "residual", "equalize", "compress"),
)


@dataclass(frozen=True)
class Settings:
    """docs/settings.md is the reference for users."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    max_grad_norm: float | None = None
    """Clip the averaged gradient to this norm."""
    rule: str = "eigen"
    """Left out, it is "adam" beside a setting that the eigen rule does not go with."""
    momentum: float = 0.95
    """Muon's."""

    bits: float | str | tuple[tuple[int, float], ...] | None = None
    """The budget, in bits a parameter a step; or "auto"; or pairs of a step and the budget after it."""
    max_bits: float | None = None
    """The most that "auto" may choose, and what it begins with."""
    compression: float | None = None
    """The budget, as how many times fewer bytes than a dense all-reduce in the model's dtype."""
    rank: int | None = None
    embedding_rank: int | None = None
    """For embeddings and the output head. Follows `rank`."""
    refresh_every: int | None = None
    """Steps between two refreshes of one basis. Left out, it adapts."""
    embedding_refresh_every: int | None = None
    scale: float = 0.9
    """The size of a matrix's step, relative to `lr`."""
    embedding_scale: float = 1.3
    residual: bool = True
    """Keep what the cores missed, and send it at a later refresh."""
    equalize: bool = True
    """Bring rows and columns to one magnitude, in the gradient and in the update."""
    wire_bits: int | None = None
    """Bits for each number of a core or sketch. Left out: 4, or 2 under a tight budget."""
    codec: str = "levels"
    compress: tuple[str, ...] = ()
    """Patterns of parameter names to compress although they would be left dense."""
    dense: tuple[str, ...] = ()
    """Patterns of parameter names to leave dense."""

    local_steps: int | None = None
    """Nodes train by themselves, and each part of the model is synced once in this many steps."""
    sync_delay: int | None = None
    """Steps from when a sync leaves until it lands."""
    outer_lr: float | None = None
    outer_momentum: float | None = None
    """Left out, both follow from the node's own momentum."""

    store: str | None = None
    """The URL of a bucket, or a folder. With it, this job is one site of the run there."""
    site: str | None = None
    founder: str | None = None
    """The site whose weights begin the run."""
    site_timeout: float | None = None
    """Seconds for which one site may hold the others back. Left out, it follows their steps and links."""
    site_tokens: int | None = None
    """The tokens of one step, where they cannot be counted."""

    node_size: int | None = None
    """Ranks that share a fast link."""
    link: str = "process_group"
    link_timeout: float | None = None
    """Seconds for which another node may be silent. Left out, it is the process group's timeout."""
    offload: bool = False
    """Keep the residual and the master weights in host memory."""
    check_every: int = 500
    """Steps between checks that replicas agree. 0 turns them off."""
    metrics: str | None = None
    """A folder, or a .jsonl file, for the metrics that `lowrank report` reads."""
    seed: int = 0
    preset: str = "default"

    def budget(self, element_size: int) -> float | None:
        """Return the stated first budget in bits a parameter a step, for gradients of this many bytes a number."""
        if isinstance(self.bits, tuple):
            return self.bits[0][1]
        if isinstance(self.bits, str):
            return self.most_auto_bits
        return 8 * element_size / self.compression if self.compression else self.bits

    @property
    def most_auto_bits(self) -> float:
        return self.max_bits or (float(f"{AUTO_BITS_A_SYNC / self.local_steps:.2g}") if self.local_steps else AUTO_BITS)

    def at(self, bits: float | None) -> "Settings":
        """Return the settings with this budget in the place of their own, if one is given."""
        return self if bits is None else replace(self, bits=bits, max_bits=None, compression=None, rank=None)


def _number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _whole(least: int) -> tuple[Callable[[Any], bool], str]:
    return lambda v: _number(v) and v == int(v) and least <= v < 2**31, f"a whole number, {least} or more"


def _one_of(names: Collection[str]) -> tuple[Callable[[Any], bool], str]:
    return lambda v: isinstance(v, str) and v in names, " or ".join(map(repr, names))


def _is_a_store(value: Any) -> bool:
    """Settings are logged and saved, so a URL must hold no password and no token."""
    is_url = isinstance(value, str) and "://" in value
    return isinstance(value, str) and bool(value.strip()) and not (is_url and re.search(r"\?|//[^/]*:[^/]*@", value))


def _listing(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _is_a_budget(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return value == AUTO or (_number(value) and value > 0)
    steps = list(map(str, value))
    are_steps = "0" in steps and all(step.isascii() and step.isdigit() for step in steps)
    return are_steps and all(_number(bits) and bits > 0 for bits in value.values())


_POSITIVE = (lambda v: _number(v) and v > 0, "a number above 0")
_NOT_NEGATIVE = (lambda v: _number(v) and v >= 0, "a number, 0 or more")
_FLAG = (lambda v: isinstance(v, bool), "true or false")
_PATTERNS = (
    lambda v: isinstance(v, str) or (_listing(v) and all(isinstance(pattern, str) for pattern in v)),
    'a list of patterns, such as ["*.lm_head.*"]',
)
_CHECKS: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(["lr", "weight_decay", "max_grad_norm"], _NOT_NEGATIVE),
    **dict.fromkeys(["max_bits", "eps", "scale", "embedding_scale", "outer_lr"], _POSITIVE),
    **dict.fromkeys(["site_timeout", "link_timeout"], _POSITIVE),
    "bits": (_is_a_budget, 'a number above 0, "auto", or budgets by step from step 0, such as {"0": 1, "500": 0.5}'),
    **dict.fromkeys(["rank", "embedding_rank", "node_size", "local_steps", "sync_delay", "site_tokens"], _whole(1)),
    **dict.fromkeys(["refresh_every", "embedding_refresh_every"], _whole(2)),
    **dict.fromkeys(["check_every", "seed"], _whole(0)),
    **dict.fromkeys(["residual", "equalize", "offload"], _FLAG),
    **dict.fromkeys(["compress", "dense"], _PATTERNS),
    "betas": (
        lambda v: _listing(v) and len(v) == 2 and all(_number(beta) and 0 <= beta < 1 for beta in v),
        "two numbers from 0 to below 1, such as [0.9, 0.999]",
    ),
    **dict.fromkeys(
        ["momentum", "outer_momentum"], (lambda v: _number(v) and 0 <= v < 1, "a number from 0 to below 1, such as 0.8")
    ),
    "compression": (lambda v: _number(v) and v > 1, "a number above 1, such as 30"),
    "store": (_is_a_store, 'a URL with no credentials in it, such as "s3://bucket/runs/first", or a folder'),
    **dict.fromkeys(
        ["site", "founder"],
        (
            lambda v: isinstance(v, str) and v.isprintable() and 0 < len(v) <= 64,
            'a name of up to 64 characters, such as "paris"',
        ),
    ),
    "metrics": (lambda v: isinstance(v, str) and bool(v), 'a folder, such as "runs/first"'),
    "wire_bits": (lambda v: v in (2, 4, 8, 16, 32), "2, 4, 8, 16 or 32"),
    "preset": _one_of(PRESETS),
}
_MUON_CHECKS: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(["use_muon", "nesterov"], _FLAG),
    "momentum": _CHECKS["momentum"],
    "ns_steps": _whole(1),
    "ns_coefficients": (lambda v: _listing(v) and len(v) == 3 and all(map(_number, v)), "three numbers"),
    "adjust_lr_fn": (lambda v: v in (None, "original", "match_rms_adamw"), "'original' or 'match_rms_adamw'"),
}


def check_muon_options(group: Mapping[str, Any]) -> None:
    for key, (valid, wanted) in _MUON_CHECKS.items():
        if key in group and not valid(group[key]):
            raise LowRankError(f"A parameter group's {key!r} is {group[key]!r}. It must be {wanted}.")


def _conflicts_with_eigen(settings: Settings) -> list[str]:
    conflicts = {
        "'store'": settings.store is not None,
        "'local_steps'": settings.local_steps is not None,
        "the preset": settings.preset != "default",
        "'residual': false": not settings.residual,
        "'equalize': false": not settings.equalize,
    }
    return [name for name, is_set in conflicts.items() if is_set]


def check_eigen(settings: Settings) -> None:
    for name in _conflicts_with_eigen(settings):
        raise LowRankError(
            f"The rule 'eigen' exchanges at every step, with a residual and whitening of its own, so it does not go "
            f"with {name}. Remove that, or set 'rule' to 'adam'."
        )


def read_settings(given: Mapping[str, Any]) -> Settings:
    """Check what a user wrote, and fill in the preset and the defaults. `None` stands for the default."""
    types = {field.name: str(field.type) for field in fields(Settings)}
    values: dict[str, Any] = {}
    for key, value in given.items():
        if key in _OF_THE_LIGHTHOUSE:
            raise LowRankError(
                f"{key!r} is gone: sites now meet in an object store. Remove it, and set 'store' to a URL such as "
                "\"s3://bucket/runs/first\", and 'founder' to the site whose weights or checkpoint begin the run."
            )
        if key not in types:
            close = difflib.get_close_matches(str(key).lower(), types, n=1)
            fix = f"Did you mean {close[0]!r}?" if close else f"The settings are: {', '.join(types)}."
            raise LowRankError(f"LowRankAdam has no setting {key!r}. {fix}")
        if value is None:
            continue
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        valid, wanted = _one_of(CHOICES[key]) if key in CHOICES else _CHECKS[key]
        if not valid(value):
            hint = ' Only Trainer and Accelerate fill in "auto".' if value == "auto" else ""
            shown = "not usable" if key == "store" else repr(value)
            raise LowRankError(f"The setting {key!r} is {shown}. It must be {wanted}.{hint}")
        if key in ("compress", "dense", "betas"):
            value = (value,) if isinstance(value, str) else tuple(value)
        if isinstance(value, Mapping):
            value = tuple(sorted((int(step), bits) for step, bits in value.items()))
        values[key] = int(value) if types[key].startswith(("int", "<class 'int")) else value
    _check_changing_budget(values)
    if len(budgets := [key for key in ("bits", "compression", "rank") if key in values]) > 1:
        raise LowRankError(f"Both {budgets[0]!r} and {budgets[1]!r} are set, and each gives the budget. Remove one.")
    if values.get("preset") == "tsr-adam" and values.get("residual"):
        raise LowRankError(
            "The preset 'tsr-adam' has no step that would send a residual. Remove 'residual', or the preset."
        )
    if "momentum" in values and values.get("rule") != "muon":
        raise LowRankError("'momentum' is Muon's. Set 'rule' to 'muon' too, or give Adam's as the first of 'betas'.")
    values = PRESETS[values.get("preset", "default")] | values
    values = _site_defaults(values) | values
    settings = Settings(**_local_defaults(values) | values)
    return replace(settings, rule="adam") if "rule" not in values and _conflicts_with_eigen(settings) else settings


def _check_changing_budget(values: Mapping[str, Any]) -> None:
    bits = values.get("bits")
    if "max_bits" in values and bits != AUTO:
        raise LowRankError(
            "'max_bits' is the cap of a budget that follows the link. Set 'bits' to \"auto\", or remove it."
        )
    if "store" in values and isinstance(bits, str | tuple):
        raise LowRankError(f"Give 'bits' a number. {FIXED_AT_SITES}")
    if bits == AUTO and values.get("link", Settings.link) != Settings.link:
        raise LowRankError(
            f"'bits' cannot follow the link {values['link']!r}, which is not measured. Give it a number."
        )


def _site_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    if "store" not in values:
        if unused := [key for key in _OF_SITES if key in values]:
            raise LowRankError(f"{unused[0]!r} belongs to a run of several sites. Set 'store' too, or remove it.")
        return {}
    if unused := [key for key in ("codec", "link") if key in values]:
        raise LowRankError(f"Sites have a {unused[0]} of their own. Remove {unused[0]!r}, or 'store'.")
    if "site" not in values:
        raise LowRankError("With a 'store', each job needs a name of its own. Set 'site', to \"paris\" for example.")
    return {} if "local_steps" in values else EVERY_STEP | {"momentum": Settings.momentum}


def _local_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Refuses the settings that would have no effect, with local steps or without."""
    local_steps = values.get("local_steps")
    if local_steps is None:
        if unused := [key for key in _OF_LOCAL_STEPS if key in values]:
            raise LowRankError(f"{unused[0]!r} belongs to local steps. Set 'local_steps' too, or remove it.")
        return {}
    if unused := [key for key in _OF_CORES if key in values]:
        source = "the preset" if unused[0] in PRESETS[values.get("preset", "default")] else "it"
        raise LowRankError(
            f"{unused[0]!r} is for cores, and neither local steps nor sites send any. Remove {source}: "
            "'bits' sets the traffic."
        )
    if local_steps > MOST_LOCAL_STEPS:
        raise LowRankError(f"'local_steps' is {local_steps}. It must be at most {MOST_LOCAL_STEPS}.")
    if values.get("sync_delay", 0) > local_steps:
        raise LowRankError(
            f"'sync_delay' is {values['sync_delay']}, but a part's sync must land before its next one leaves. Set it "
            f"to at most 'local_steps', which is {local_steps}."
        )
    return {"sync_delay": min(local_steps, max(2, local_steps // 4)), "momentum": LOCAL_MOMENTUM}
