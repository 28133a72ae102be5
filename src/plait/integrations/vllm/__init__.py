"""The vLLM plug-in, which PLAIT_VLLM turns on.

Every process of vLLM loads this module and calls `register`, so it imports nothing heavy.
"""

import os

# The spellings of the settings table, which is too heavy to load for a plug-in that stays idle.
_OFF = ("", "0", "false", "no", "off")


def register() -> None:
    """Put this process's vLLM on Plait, if PLAIT_VLLM says so. It may be called many times."""
    if os.environ.get("PLAIT_VLLM", "").strip().lower() in _OFF:
        return
    from plait.runtime.engine import require_engine
    from plait.settings import read_settings

    read_settings()  # A bad value stops vLLM here, before it starts its workers.
    require_engine()
    from plait.integrations.vllm.plugin import install

    install(register)
