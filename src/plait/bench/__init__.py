"""Time a collective over a range of sizes and check its results: what `plait bench` does.

Options, columns and bus bandwidth mean what they do in nccl-tests, so that figures compare.
"""

from plait.bench.loop import Row, Timing, measure
from plait.bench.sweep import Sweep
from plait.bench.tuner import tune

__all__ = ["Row", "Sweep", "Timing", "measure", "tune"]
