"""The links between one host's GPUs, from their vendor's management library."""

from plait.topology.gpus.discovery import describe, discover_gpus

__all__ = ["describe", "discover_gpus"]
