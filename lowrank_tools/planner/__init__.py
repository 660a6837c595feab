"""The arithmetic behind `lowrank plan`."""
