"""Runs a function in a process of its own.

A JAX backend starts threads that would break later forks of pytest's process, and the reference
interpreter aborts the process that it is in.
"""

import importlib

from tests.support import job


def apart(module, function, *args, devices=1):
    """What `function` of the neighbouring `module` returns, with so many CPU devices."""
    call = f"{__package__}.{module}", function, args, devices
    return job.run(1, _call, *call, init=False, deadline=240, preload=("plait.jax",))[0]


def _call(_, module, function, args, devices):
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    return getattr(importlib.import_module(module), function)(*args)
