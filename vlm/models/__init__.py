"""A short recipe for each family, the registry, and the weight loader."""
