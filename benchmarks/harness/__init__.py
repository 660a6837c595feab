"""What the benchmarks share: ranks, links, rivals and tables."""
