"""The vLLM plug-in, which PLAIT_VLLM turns on.

Every process of vLLM loads this module and calls `register`, so it imports nothing heavy.
"""

from plait._util.text import may_be_on


def register() -> None:
    """Put this process's vLLM on Plait, if PLAIT_VLLM says so. It may be called many times."""
    if not may_be_on("PLAIT_VLLM"):
        return
    from plait.runtime.engine import require_engine
    from plait.settings import read_settings

    read_settings()  # A bad value stops vLLM here, before it starts its workers.
    require_engine()
    from plait.integrations.vllm.plugin import install

    install(register)
