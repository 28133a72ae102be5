"""What the tests and the benchmarks share: hosts made of namespaces, and JAX on loopback."""
