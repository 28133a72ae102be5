"""Passes over StableHLO, on jaxlib's bindings of MLIR."""
