"""The public functions. Each goes in a straight line: read the request, solve it, and present the result."""
