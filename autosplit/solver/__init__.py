"""Exact placement, the longest context and remedies. Nothing here names a loader."""
