"""Applying a plan to a real loader. The only home of torch, which is imported when first needed.

These modules also run in the loader's own interpreter (child.py), so they use the standard library alone.
"""
