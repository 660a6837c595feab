"""The eigen rule, in which one pair of bases codes the gradient and preconditions it. See docs/internals/method.md.

A leading `b` counts slabs of one shape. `slab.py` has a whole step, and the other modules have its parts.
"""
