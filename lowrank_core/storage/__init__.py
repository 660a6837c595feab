"""Stored formats, and the folders that hold them."""
