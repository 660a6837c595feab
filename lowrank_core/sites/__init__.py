"""Separate jobs that train one model, and meet only in an object store. docs/internals/method.md has the protocol."""
