"""All uses of vLLM's unstable names, which is all but `DeviceCommunicatorBase` and the entry point.

A platform plug-in could name a communicator without any patch. But vLLM takes only one of those,
none under VLLM_TARGET_DEVICE=cpu, and has no hook at all for its Gloo groups.
"""

import logging
import re
import sys
from collections.abc import Callable
from datetime import timedelta
from importlib import import_module
from typing import Any

import vllm
from torch.distributed import ProcessGroup

OLDEST, NEWEST = (0, 32), (0, 36)

# A patch of a name that vLLM has dropped would do nothing, and say nothing.
_NEEDED = {
    "vllm.config": ["ParallelConfig"],
    "vllm.distributed.utils": ["init_gloo_process_group", "get_distributed_timeout_or_none"],
    "vllm.envs": ["environment_variables", "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"],
    "vllm.platforms": ["current_platform"],
}


def check_version() -> None:
    version = str(vllm.__version__)
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    known = "vLLM {}.{} to {}.{}".format(*OLDEST, *NEWEST)
    remedy = f"Install {known}, or unset PLAIT_VLLM"
    if release < OLDEST:
        raise ImportError(f"PLAIT_VLLM does not work with vLLM {version}. {remedy}")
    for module, names in _NEEDED.items():
        for name in names:
            if not _exists(module, name):
                raise ImportError(
                    f"PLAIT_VLLM needs {module}.{name}, which vLLM {version} lacks. {remedy}"
                )
    if release > NEWEST:
        logging.getLogger(__name__).warning("PLAIT_VLLM is written for %s, not %s", known, version)


def _exists(module: str, name: str) -> bool:
    try:
        return hasattr(import_module(module), name)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        return False


def runs_on_cpu() -> bool:
    from vllm.platforms import current_platform

    return bool(current_platform.is_cpu())


def replace_cpu_communicator(qualified_name: str) -> None:
    from vllm.platforms import current_platform

    type(current_platform).get_device_communicator_cls = staticmethod(lambda: qualified_name)


def add_to_compile_cache_key(variable: str) -> None:
    from vllm import envs

    envs.environment_variables[variable] = lambda: True


def replace_stateless_groups(make: Callable[..., ProcessGroup]) -> None:
    """These groups construct Gloo's backend themselves, out of `torch.distributed`'s sight."""
    from vllm.distributed import utils

    _rebind(utils.init_gloo_process_group, make)
    # From 0.36, for fault tolerance. vLLM's own calls a private method of Gloo's backend.
    if set_timeout := getattr(utils, "set_gloo_backend_timeout", None):
        _rebind(set_timeout, lambda group, timeout: group.set_timeout(timeout))


def _rebind(old: Callable[..., object], new: Callable[..., object]) -> None:
    """In the modules that have already imported the function by name, too."""
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and getattr(module, "__dict__", {}).get(old.__name__) is old:
            setattr(module, old.__name__, new)


def call_on_receiving_config(function: Callable[[], None]) -> None:
    """Make any process that unpickles this one's `ParallelConfig` call `function` first.

    A data-parallel engine makes its stateless group before it loads plug-ins. Without this, a
    forked engine would use Plait there and a spawned one Gloo, and the two would never meet.
    """
    from vllm.config import ParallelConfig

    reduce = ParallelConfig.__reduce_ex__

    def reduce_with_call(config: object, protocol: int) -> tuple[Any, ...]:
        _, _, *state = reduce(config, protocol)
        return (_call_and_make, (function, type(config)), *state)

    ParallelConfig.__reduce_ex__ = reduce_with_call


def _call_and_make(function: Callable[[], None], kind: type) -> object:
    function()
    return object.__new__(kind)


def configured_timeout() -> timedelta | None:
    """That of --distributed-timeout-seconds."""
    from vllm.distributed.utils import get_distributed_timeout_or_none

    timeout: timedelta | None = get_distributed_timeout_or_none()
    return timeout


def expert_router(cpu_group: ProcessGroup) -> Any:
    """vLLM's dispatch and combine for experts, built on `all_gatherv` and `reduce_scatterv`."""
    from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager

    return AgRsAll2AllManager(cpu_group)
