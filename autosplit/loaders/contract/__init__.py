"""What every loader provides, and the types in which it does so. The solver imports nothing else of the loaders."""
