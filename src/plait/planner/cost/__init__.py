"""The cost models: `cpu` for the engine, from its `load` and `links`, and `gpu` for kernels."""
