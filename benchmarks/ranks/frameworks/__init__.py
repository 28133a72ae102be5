"""The programs of ranks that use PyTorch or JAX."""
