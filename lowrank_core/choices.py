"""The rules, codecs and links that settings can name. docs/internals/code.md shows how to add one."""

import pkgutil
from typing import Any

CHOICES: dict[str, dict[str, Any]] = {
    "rule": {
        "adam": "lowrank_core.rules.adam:Adam",
        "eigen": "lowrank_core.rules.adam:Adam",  # For what it leaves dense. Its matrices have a batch of their own.
        "muon": "lowrank_core.rules.muon:Muon",
    },
    "codec": {"levels": "lowrank_core.codecs.levels:Levels"},
    "link": {"process_group": "lowrank_core.links.process_group:ProcessGroupLink"},
}
"""The built-in classes are given by their paths, because they import the settings."""


def register(setting: str, name: str, kind: type) -> None:
    """Let the setting "rule", "codec" or "link" take the value `name`. Call it on every rank."""
    CHOICES[setting][name] = kind


def class_of(setting: str, name: str) -> Any:
    kind = CHOICES[setting][name]
    return pkgutil.resolve_name(kind) if isinstance(kind, str) else kind
