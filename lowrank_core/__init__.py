"""The method and its engine, for torch alone. Users import `ds_lowrank` or `fsdp_lowrank`; the modules here are
internal."""

from .errors import LowRankError

__version__ = "0.2.0"
__all__ = ["LowRankError"]
