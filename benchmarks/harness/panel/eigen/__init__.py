"""A prototype of a rule in which one pair of bases both codes the gradient and preconditions it. No back end has it."""
