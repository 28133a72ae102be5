"""For a fork server: Dynamo and Inductor, which take as long to import as the rest of PyTorch.

Optimizers, FSDP and DTensor import them too.
"""

import importlib
import os

os.environ |= {
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # Probing for vector instructions, and their headers, would take most of a compilation's time.
    "ATEN_CPU_CAPABILITY": "default",
    "TORCHINDUCTOR_VEC_ISA_OK": "0",
}

for name in ("_dynamo", "_inductor.compile_fx", "distributed.fsdp", "distributed.checkpoint"):
    importlib.import_module(f"torch.{name}")
