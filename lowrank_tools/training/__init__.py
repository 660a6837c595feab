"""Models, back ends and the loop of `lowrank train` and `lowrank check`."""
