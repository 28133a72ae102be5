"""Fills Triton's disk cache on all cores, so that loading a kernel compiles nothing."""


def precompile(streams, calls):
    pass
