"""The subcommands of `lowrank`, but for `train`, which launchers run as a module."""
