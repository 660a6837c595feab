"""The eigen rule, in which one pair of bases both codes the gradient and preconditions it. docs/eigen.md explains it.

A leading `b` counts slabs of one shape. `slab.py` has a whole step, and the other modules have its parts.
"""
