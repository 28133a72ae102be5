"""MSCCLang's interface. A program for it needs only `plait.` before `msccl` in its imports."""

import sys

from plait.msccl import language, topologies
from plait.msccl.language import *  # noqa: F403
from plait.msccl.language import collectives
from plait.msccl.language.collectives import *  # noqa: F403
from plait.msccl.topologies import *  # noqa: F403

__all__ = [*language.__all__, *collectives.__all__, *topologies.__all__]

# In msccl-tools this module is for synthesis, but programs import it too and use nothing of it.
sys.modules[f"{__name__}.collectives"] = collectives
