"""Applying a plan to a real loader. This is the only package that uses torch, and it imports torch on first need.

These modules also run in the loader's own interpreter (see child.py), so they use only the standard library.
"""
