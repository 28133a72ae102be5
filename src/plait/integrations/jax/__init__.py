"""`plait.jax.jit`: the graph passes for JAX, and its collectives across processes on the engine."""
