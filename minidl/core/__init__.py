"""The seam between the framework and its backends: dtypes, geometry, primitives, programs and the registry."""
