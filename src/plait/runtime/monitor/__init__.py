"""Seeing where the ranks of a running job are: `plait status` and traces."""
