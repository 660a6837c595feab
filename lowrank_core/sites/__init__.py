"""Separate jobs that train one model, and meet only in an object store. docs/sites.md describes the protocol."""
