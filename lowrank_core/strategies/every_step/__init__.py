"""Nodes average their compressed gradients at every step, so all of them always have the same weights."""
