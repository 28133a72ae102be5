"""Turning a failure into an error, and going on after one with `shrink`."""
