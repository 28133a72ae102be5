"""Starts JAX's distributed runtime for a job on this machine, with all its traffic on loopback."""

from functools import partial
from unittest import mock

import jax
from jaxlib import _jax


def initialize(rank, size, port, host="127.0.0.1"):
    """Another `host` is for namespaces, between which Gloo then does not work."""
    # JAX has no setting that keeps Gloo on loopback.
    mock.patch.object(
        _jax,
        "make_gloo_tcp_collectives",
        partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1"),
    ).start()
    address = f"{host}:{port}"
    jax.distributed.initialize(
        address, size, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
