"""Codecs turn blocks of numbers into the bytes that cross the link, and back."""
