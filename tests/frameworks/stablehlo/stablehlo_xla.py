"""Runs StableHLO text in XLA, on as many CPU devices as it is for."""

import re

import numpy as np

from tests.frameworks.stablehlo.stablehlo_interpreter import inputs_of
from tests.frameworks.stablehlo.stablehlo_process import apart


def execute(*programs):
    """As `interpret` does, but groups may be of any size."""
    most = max(replicas * partitions for _, (replicas, partitions) in programs)
    return apart("stablehlo_xla", "_execute_all", programs, devices=most)


def _execute_all(programs):
    return [_execute(*program) for program in programs]


def _execute(text, grid):
    import jax
    from jax.extend.backend import get_backend, get_compile_options

    devices = jax.devices()[: grid[0] * grid[1]]
    options = get_compile_options(*grid, np.reshape(devices, grid))
    options.executable_build_options.use_spmd_partitioning = grid[1] > 1
    # "Manual" tells the partitioner that the program is already that of one device.
    manual = '{mhlo.sharding = "{manual}"}'
    main = rf"@main(\1 {manual}) -> (\2 {manual})"
    entered = re.sub(r"@f\((%\w+: \S+)\) -> (\S+)", main, text)
    program = get_backend().compile_and_load(entered, devices, options)
    parts = [jax.device_put(*each) for each in zip(inputs_of(text, grid), devices, strict=True)]
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "all"), jax.P())
    whole = jax.make_array_from_single_device_arrays(parts[0].shape, sharding, parts)
    (results,) = program.execute_sharded([whole]).disassemble_into_single_device_arrays()
    return [np.asarray(each).tolist() for each in results]
