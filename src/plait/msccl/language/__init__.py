"""What `from msccl.language import *` gives a program."""

import sys

from plait.msccl.language.contents import Buffer, Chunk, ReduceChunk
from plait.msccl.language.program import XML, Check, MSCCLProgram, Print, ThreadblockPolicy, chunk
from plait.msccl.language.references import Ref

__all__ = [
    "XML",
    "Buffer",
    "Check",
    "Chunk",
    "MSCCLProgram",
    "Print",
    "ReduceChunk",
    "Ref",
    "ThreadblockPolicy",
    "chunk",
]

# Some programs take `Buffer` and `ThreadblockPolicy` from where msccl-tools defines them.
sys.modules[f"{__name__}.ir"] = sys.modules[__name__]
