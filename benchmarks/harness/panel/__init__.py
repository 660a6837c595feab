"""The quality benchmark: workloads, contestants, and one run of one on the other."""
