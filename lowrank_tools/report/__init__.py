"""Metrics files, and the page that `lowrank report` makes of them."""
