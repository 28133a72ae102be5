"""Thin adapters between frameworks and the communicator. Each loads its framework on first use."""
