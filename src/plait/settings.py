"""The PLAIT_* environment variables."""

import os
import re
import warnings
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any

from plait import algorithms
from plait._util.text import SWITCH, alternatives, is_schedule_path
from plait.algorithms.applicability import serves_alltoallv
from plait.compiler.plan import Precision, Protocol
from plait.language import Schedule
from plait.language.collectives import COLLECTIVES
from plait.planner.quantization import QUANTIZABLE, REDUCING
from plait.topology.transports import TRANSPORTS

_PREFIX = "PLAIT_"
_MAX_CHANNELS = 16


def _seconds(text: str) -> float:
    if not float(text) > 0:
        raise ValueError
    return float(text)


def _channels(text: str) -> int:
    if not 1 <= int(text) <= _MAX_CHANNELS:
        raise ValueError
    return int(text)


def _names(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip() for name in text.split(",")))
    if not all(names):
        raise ValueError
    return names


def _ports(text: str) -> tuple[int, ...]:
    ports: set[int] = set()
    for entry in text.split(","):
        if not (span := re.fullmatch(r"\s*([0-9]+)\s*(?:-\s*([0-9]+)\s*)?", entry)):
            raise ValueError
        first, last = int(span[1]), int(span[2] or span[1])
        if not 0 < first <= last < 1 << 16:
            raise ValueError
        ports.update(range(first, last + 1))
    return tuple(sorted(ports))


def _one_of(meanings: Mapping[str, object]) -> Callable[[str], object]:
    return lambda text: meanings[text.lower()]


class _FileError(ValueError):
    """Its message says more than the list of good values would."""


def _algorithms(text: str) -> dict[str, str | Schedule]:
    chosen: dict[str, str | Schedule] = {}
    for entry in text.split(","):
        collective, _, name = (part.strip() for part in entry.partition("="))
        collective = collective.lower()
        if collective not in COLLECTIVES:
            collective, name = "", entry.strip()
        if is_schedule_path(name):
            schedule = _schedule(name)
            if schedule.collective.name not in ([collective] if collective else COLLECTIVES):
                wanted = collective or "a built-in collective"
                raise _FileError(f"{name} is a schedule of {schedule.collective}, not of {wanted}")
            chosen[schedule.collective.name] = schedule
            continue
        name = name.lower()
        having = [c for c in COLLECTIVES if collective in ("", c) and name in algorithms.names(c)]
        if not having:
            raise ValueError
        chosen |= dict.fromkeys(having, name)
    return chosen


def _precisions(text: str) -> dict[str, Precision] | None:
    chosen: dict[str, Precision] = {}
    # A collective that is named overrides a bare value, in whichever order they come.
    for entry in sorted(text.lower().split(","), key=lambda entry: "=" in entry):
        collective, equals, name = (part.strip() for part in entry.rpartition("="))
        if equals and collective not in QUANTIZABLE:
            raise ValueError
        chosen |= dict.fromkeys([collective] if equals else REDUCING, Precision[name])
    return {collective: each for collective, each in chosen.items() if each} or None


def _schedule(path: str) -> Schedule:
    try:
        return _load(os.path.abspath(path), os.stat(path).st_mtime_ns)
    except OSError as error:
        raise _FileError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise _FileError(error) from None


@cache
def _load(path: str, version: int) -> Schedule:
    """Once for all of a process's communicators, which then share the plans too."""
    from plait.msccl.xml import load

    return load(path)


def _choice_text(choice: str | Precision | Schedule) -> str:
    """Ranks may have one schedule under different paths, or different ones under the same."""
    if not isinstance(choice, Schedule):
        return getattr(choice, "name", str(choice))
    return f"{choice.name} (checksum {zlib.crc32(str(choice).encode()):08x})"


def _algorithm_values() -> str:
    families = "; ".join(f"{c}: {', '.join(algorithms.names(c))}" for c in COLLECTIVES)
    return (
        f"a name or an .xml file, or collective=either, or several with commas between ({families})"
    )


def _setting(
    default: object,
    parse: Callable[[str], object],
    values: str,
    meaning: str,
    agreed: bool = False,
    secret: bool = False,
) -> Any:
    facts = {"parse": parse, "values": values, "meaning": meaning, "agreed": agreed}
    return field(default=default, metadata=facts, repr=not secret)


def _trace_path(text: str) -> str:
    if text.lower() not in SWITCH:
        return text
    return "." if SWITCH[text.lower()] else ""


@dataclass(frozen=True)
class Settings:
    timeout: float = _setting(
        600.0,
        _seconds,
        "a positive number of seconds, or inf",
        "How long a call may make no progress, and start-up may take. The default is 600. "
        "A `timeout=` at start-up overrides it.",
    )
    heartbeat_timeout: float = _setting(
        8.0,
        _seconds,
        "a positive number of seconds, or inf",
        "How long a rank on another host may leave heartbeats unanswered before it counts as lost, "
        "and any rank before `shrink` may drop it. The default is 8.",
    )
    algorithm: Mapping[str, str | Schedule] | None = _setting(
        None,
        _algorithms,
        _algorithm_values(),
        "Forces an algorithm. A bare name applies to every collective that has it. "
        "A call that [a file](xml.md#running) does not fit is an error. "
        "A call's `algorithm=` overrides it.",
        agreed=True,
    )
    protocol: Protocol | None = _setting(  # noqa: RUF009
        None,
        _one_of(Protocol.__members__),
        "ll, ll128 or simple",
        "Forces the protocol of collectives in shared memory. `ll128` means `ll`.",
        agreed=True,
    )
    transport: str | None = _setting(
        None,
        _one_of({name: name for name in TRANSPORTS}),
        alternatives(TRANSPORTS),
        "Forces a transport between all ranks. Start-up fails if some pair cannot use it.",
        agreed=True,
    )
    channels: int | None = _setting(
        None,
        _channels,
        f"a whole number from 1 to {_MAX_CHANNELS}",
        "Forces the number of channels that each message is split across.",
        agreed=True,
    )
    threads: int = _setting(
        1,
        _channels,
        f"a whole number from 1 to {_MAX_CHANNELS}",
        "The most [threads](../guides/algorithms.md#threads) of a rank that may work on one long "
        "collective within a host. The default is 1.",
        agreed=True,
    )
    precision: Mapping[str, Precision] | None = _setting(
        None,
        _precisions,
        "fp8, int8, bf16 or exact, or collective=one of those, or several with commas between "
        f"({', '.join(QUANTIZABLE)})",
        "Allows [low precision](../guides/precision.md) on the wire, "
        "where the planner predicts a gain. "
        "A bare value applies to all_reduce and reduce_scatter only. "
        "A call's `precision=` overrides it.",
        agreed=True,
    )
    reproducible: bool = _setting(
        False,
        _one_of(SWITCH),
        "0 or 1",
        "Reduces floats in the order of ranks, so that a result's bits depend on the values and "
        "the rank count alone. "
        "[Algorithms](../guides/algorithms.md#reproducible-sums) has the cost.",
        agreed=True,
    )
    gpu: str | None = _setting(
        None,
        _one_of({name: name for name in ("host", "kernels", "interpreter")}),
        "host, kernels or interpreter",
        "With `host`, [a GPU's arrays](../guides/gpu.md) always go through the host, "
        "with no warning. "
        "With `kernels`, AMD's GPUs run kernels too, as NVIDIA's do by default. "
        "With `interpreter`, PyTorch's CPU tensors stand for a GPU's, and the kernels run in "
        "Triton's interpreter, which is for tests.",
        agreed=True,
    )
    interface: tuple[str, ...] = _setting(
        (),
        _names,
        "an interface's name or address, or several with commas between",
        "The interfaces for traffic between hosts, over which channels are striped. "
        "The default is the one that reaches the rendezvous.",
    )
    ports: tuple[int, ...] = _setting(
        (),
        _ports,
        "a port from 1 to 65535, a range such as 20000-20007, or several with commas between",
        "The only TCP ports on which ranks listen, apart from `MASTER_PORT`. "
        "[One for each rank of a host](../guides/hosts.md#firewalls) is enough. "
        "By default Linux picks them.",
    )
    host_id: str = _setting(
        "", str, "any text", "Ranks with different values count as different hosts."
    )
    socket_dir: str = _setting(
        "",
        str,
        "a directory",
        "Lets ranks share memory across containers that all mount this directory.",
    )
    token: str = _setting(
        "",
        str,
        "any text",
        "The job's [secret](../guides/security.md), which every rank must then have. "
        "It is never sent.",
        secret=True,
    )
    trust_network: bool = _setting(
        False,
        _one_of(SWITCH),
        "0 or 1",
        "Lets hosts that share no secret form a job, if all ranks have it. Anyone who can reach "
        "them can then join, read the data and run code in the ranks.",
    )
    encrypt: bool = _setting(
        False,
        _one_of(SWITCH),
        "0 or 1",
        "[Encrypts](../guides/security.md#encryption) the traffic between hosts with TLS 1.3. "
        "It needs OpenSSL and a shared secret, and rules out RDMA.",
        agreed=True,
    )
    job_id: str = _setting(
        "",
        str,
        "any text",
        "Names the job in place of "
        "[the launcher's job and step](../guides/launchers.md#jobs-stay-apart), "
        "for ranks that come from several. Only ranks with the same value meet.",
    )
    tuning: str = _setting(
        "",
        str,
        "a file, or off",
        "The table that `plait tune` writes and start-up reads. The default is "
        "`plait/tuning.json` in the user's cache directory. Rank 0's counts for all.",
    )
    replace_gloo: bool = _setting(
        False,
        _one_of(SWITCH),
        "0 or 1",
        "Serves PyTorch's requests for a Gloo group with Plait, and says so in one line.",
    )
    vllm: bool = _setting(
        False,
        _one_of(SWITCH),
        "0 or 1",
        "Turns on [the vLLM plug-in](../guides/vllm.md).",
        agreed=True,
    )
    debug: bool = _setting(
        False,
        _one_of(SWITCH),
        "0 or 1",
        "Logs the topology and each choice of plans, through the logger `plait`.",
    )
    trace: str = _setting(
        "",
        _trace_path,
        "a file, a directory, 0 or 1",
        "Writes a timeline of all ranks' calls, which Perfetto opens. In a directory, or with 1 in "
        "the current one, the file is `plait-trace.json`.",
    )

    def __post_init__(self) -> None:
        if self.encrypt and self.transport == "fabric":
            raise ValueError(
                "PLAIT_TRANSPORT is fabric and PLAIT_ENCRYPT is 1, but only TCP can be encrypted. "
                "Unset one of them"
            )

    def algorithm_for(self, collective: str, is_alltoallv: bool) -> Any:
        """A name or a schedule, if PLAIT_ALGORITHM has one for such a call."""
        chosen = (self.algorithm or {}).get(collective)
        # A file that forwards blocks is an error, like any other that does not fit its call.
        if is_alltoallv and isinstance(chosen, str):
            return chosen if serves_alltoallv(algorithms.get(collective, chosen)) else None
        return chosen

    def agreed(self) -> dict[str, str]:
        """Those that every rank of a job must have alike, as text."""
        shown = {}
        for setting in fields(self):
            value = getattr(self, setting.name)
            if setting.metadata["agreed"] and value != setting.default:
                if isinstance(value, bool):
                    value = int(value)
                elif isinstance(value, Mapping):
                    value = ",".join(f"{c}={_choice_text(value[c])}" for c in sorted(value))
                shown[_PREFIX + setting.name.upper()] = str(getattr(value, "name", value))
        return shown


def _of_service(name: str, environment: Mapping[str, str]) -> bool:
    """Kubernetes sets such variables in every pod, for a Service named "plait" or "plait-job"."""
    link = re.fullmatch(r"(.+?)_(SERVICE_HOST|SERVICE_PORT(_.+)?|PORT(_[0-9].*)?)", name)
    return link is not None and f"{link[1]}_SERVICE_HOST" in environment


def read_settings(environment: Mapping[str, str] = os.environ) -> Settings:
    """An empty value counts as none."""
    known = {_PREFIX + setting.name.upper(): setting for setting in fields(Settings)}
    values = {}
    for name, text in environment.items():
        if name in known and text.strip():
            facts = known[name].metadata
            try:
                values[known[name].name] = facts["parse"](text.strip())
            except _FileError as error:
                raise ValueError(f"{name} names a file that cannot be used. {error}") from None
            except (ValueError, KeyError):
                raise ValueError(f"{name} is {text!r}, but must be {facts['values']}") from None
        elif name not in known and name.startswith(_PREFIX) and not _of_service(name, environment):
            from difflib import get_close_matches

            bare = [other.removeprefix(_PREFIX) for other in known]
            near = get_close_matches(name.removeprefix(_PREFIX).upper(), bare, n=1)
            hint = (
                f"The nearest is {_PREFIX}{near[0]}" if near else f"These are: {', '.join(known)}"
            )
            warnings.warn(f"{name} is not a setting. {hint}", stacklevel=3)
    return Settings(**values)
