"""From a program to a verified schedule, and from that to each rank's plan."""

from plait.compiler.front import compile, stages
from plait.compiler.verifier import Verdict, verify

__all__ = ["Verdict", "compile", "stages", "verify"]
