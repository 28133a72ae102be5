"""What the plug-in changes in a process of vLLM."""

import functools
import multiprocessing
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch.distributed import ProcessGroup

from plait.integrations.vllm import _compat
from plait.torch import ProcessGroupPlait, replace_gloo

_COMMUNICATOR = "plait.integrations.vllm.communicator.PlaitCommunicator"
_RAY_PREFIXES = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"


@functools.cache
def install(register: Callable[[], None]) -> None:
    """`register` is the entry point, for the processes that this one starts."""
    _compat.check_version()
    replace_gloo()
    _compat.replace_stateless_groups(_stateless_group)
    _compat.call_on_receiving_config(register)
    _pass_settings_to_ray()
    served = "CPU groups"
    if _compat.runs_on_cpu():
        _compat.replace_cpu_communicator(_COMMUNICATOR)
        # A compiled model calls one communicator's operators, and vLLM would reuse it with another.
        _compat.add_to_compile_cache_key("PLAIT_VLLM")
        served = "collectives"
    if multiprocessing.current_process().name == "MainProcess":  # vLLM's logging is not yet set up.
        news = f"Plait serves vLLM's {served}. Every node must have PLAIT_VLLM=1"
        print(f"plait: {news}", file=sys.stderr, flush=True)


def _stateless_group(
    prefix_store: Any, group_rank: int, group_size: int, timeout: timedelta
) -> ProcessGroup:
    return ProcessGroupPlait(prefix_store, group_rank, group_size, timeout)


def _pass_settings_to_ray() -> None:
    """Ray's actors inherit no variables, but vLLM copies those that have a listed prefix."""
    prefixes = [each for each in os.environ.get(_RAY_PREFIXES, "").split(",") if each]
    os.environ[_RAY_PREFIXES] = ",".join(dict.fromkeys([*prefixes, "PLAIT_"]))
