"""The parts of `plait.torchft`, a process group that torchft can reconfigure."""
