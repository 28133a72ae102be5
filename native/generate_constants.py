"""Write constants.h from the Python definitions of what both languages must agree on.

Python is the source, since its compiler and planner also work where the engine cannot be built.
"""

from collections.abc import Iterable
from enum import Enum
from pathlib import Path

from plait.bootstrap import timeouts, tokens
from plait.compiler import plan
from plait.gpu import layout
from plait.language.collectives import COLLECTIVES, OPERATORS
from plait.language.schedule import CAPACITY, Action
from plait.planner.spec import Rounding
from plait.runtime.monitor import tracing
from plait.settings import Settings
from plait.topology.transports import NETWORK_TRANSPORTS

HEADER = Path(__file__).with_name("constants.h")

ENUMERATIONS: list[type[Enum]] = [plan.Protocol, plan.Precision, plan.Where, Action, Rounding]

# Enumerations whose values Python and error messages know by name.
NAMED = {
    "Collective": [*COLLECTIVES, "custom"],
    "Operator": list(OPERATORS),
    "NetworkTransport": list(NETWORK_TRANSPORTS),
}

SIZES = {
    "kChannelLimit": plan.CHANNEL_LIMIT,
    "kLlMessageBytes": plan.LL_MESSAGE_BYTES,
    "kWhereBits": plan.WHERE_BITS,
    "kScaleBlock": plan.SCALE_BLOCK,
    "kChunkMultiple": plan.chunk_multiple(plan.Precision.exact),
    "kQuantizedChunkMultiple": plan.chunk_multiple(plan.Precision.fp8),
    "kConnectionCapacity": CAPACITY,
    "kKernelBlocks": layout.MAX_BLOCKS,
    "kKernelStopAt": layout.STOP,
    "kKernelRefusedAt": layout.REFUSED,
    "kKernelReportsAt": layout.REPORTS,
    "kKernelReportBytes": layout.REPORT_BYTES,
    "kKernelForeign": layout.FOREIGN,
    "kTraceWritersByte": tracing.WRITERS_BYTE,
}

TEXTS = {"kTokenPrefix": tokens.PREFIX, "kNoReceiver": tokens.NO_RECEIVER}

SECONDS = {
    "kLatestWarning": timeouts.LATEST_WARNING,
    "kHeartbeatTimeout": Settings.heartbeat_timeout,
}


def enumeration(name: str, members: Iterable[tuple[int, str]]) -> str:
    values = "".join(f"  {member} = {value},\n" for value, member in members)
    return f"enum class {name} : std::uint8_t {{\n{values}}};\n"


def names(name: str, members: Iterable[str]) -> str:
    values = "".join(f'  "{member}",\n' for member in members)
    return f"inline constexpr const char* k{name}Names[] = {{\n{values}}};\n"


def header() -> str:
    parts = [
        "// Written by generate_constants.py, which says where each of these is defined.\n"
        "// clang-format off\n#pragma once\n",
        "#include <chrono>\n#include <cstddef>\n#include <cstdint>\n#include <string_view>\n",
        "namespace plait {\n",
        *(
            enumeration(kind.__name__, [(each.value, each.name.lower()) for each in kind])
            for kind in ENUMERATIONS
        ),
        *(enumeration(name, enumerate(members)) for name, members in NAMED.items()),
        *(names(name, members) for name, members in NAMED.items()),
        names("Precision", [each.name for each in sorted(plan.Precision)]),
        "".join(f"inline constexpr std::size_t {name} = {n};\n" for name, n in SIZES.items()),
        "".join(
            f"inline constexpr std::chrono::seconds {name}{{{seconds:g}}};\n"
            for name, seconds in SECONDS.items()
        ),
        "".join(
            f'inline constexpr std::string_view {name} = "{text.decode()}";\n'
            for name, text in TEXTS.items()
        ),
        "}  // namespace plait\n",
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    HEADER.write_text(header(), "utf-8")
