"""Arithmetic on shapes: what is compressed, at which rank, and what leaves when."""
