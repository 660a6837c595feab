"""One step, the same on every back end."""
