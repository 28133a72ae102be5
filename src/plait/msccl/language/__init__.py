"""What `from msccl.language import *` gives a program."""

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
