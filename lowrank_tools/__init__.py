"""The `lowrank` command. Its modules are internal."""
