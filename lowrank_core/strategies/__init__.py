"""The two ways of training over a slow link. Neither knows of the other."""
