"""Searches over layouts: a split, the longest context, and remedies. It knows loaders only by their contract."""
