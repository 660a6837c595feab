"""The maths, as pure functions on stacks of matrices. Nothing here knows of other ranks."""
