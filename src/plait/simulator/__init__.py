"""The simulator: what a schedule does, message by message, on a topology that may not exist."""

from plait.simulator.front import simulate
from plait.simulator.results import Simulation

__all__ = ["Simulation", "simulate"]
