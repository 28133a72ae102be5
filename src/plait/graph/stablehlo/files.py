"""Runs the passes on StableHLO in each form that it is stored in, and gives back the same form."""

import dataclasses
import io
import os
import re
from typing import Any, BinaryIO

import jax.export
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from plait.formats.text import read_text
from plait.graph.findings import Finding, Optimized
from plait.graph.stablehlo import _compat, parsing
from plait.graph.stablehlo.artifacts import Artifact
from plait.graph.stablehlo.devices import miscount
from plait.graph.stablehlo.editing import body
from plait.graph.stablehlo.passes import run_passes

_MAX_BYTES = 2 << 30  # No artifact of jax.export can be longer.

_BYTECODE = b"ML\xefR"
_ZIP = b"PK\x03\x04"
_PRODUCER = re.compile(rb"StableHLO_v(\d+\.\d+\.\d+)\0")  # In the header of a portable artifact.
# How MLIR's tools divide a file into modules that have nothing to do with each other.
_DIVIDER = re.compile(r"^[ \t]*// -----[ \t]*$", re.MULTILINE)


def read(file: BinaryIO, source: str) -> bytes:
    data, length = bytearray(), os.fstat(file.fileno()).st_size
    while max(length, len(data)) <= _MAX_BYTES:
        if not (more := file.read(1 << 24)):
            return bytes(data)
        data += more
    raise ValueError(f"{source} is longer than the limit of {_MAX_BYTES >> 30} GiB")


def optimize(
    graph: Any, devices: int | None, source: str = "the module", as_text: bool = False
) -> Optimized[Any]:
    if devices is not None and (not isinstance(devices, int) or devices < 1):
        raise ValueError(f"the number of devices must be a positive integer, not {devices!r}")
    job = _Job(source, devices, as_text)
    result: object
    if isinstance(graph, str):
        result = job.text(graph)
    elif isinstance(graph, bytes | bytearray):
        result = type(graph)(job.file(bytes(graph)))
    else:
        result = job.exported(graph)
    return Optimized(result, tuple(job.findings))


@dataclasses.dataclass
class _Job:
    source: str
    devices: int | None
    as_text: bool
    findings: list[Finding] = dataclasses.field(default_factory=list)

    def file(self, data: bytes) -> bytes:
        if data.startswith(_BYTECODE):
            return self.bytecode(data)
        if data.startswith(_ZIP):
            raise ValueError(
                f"{self.source} is a ZIP archive, not StableHLO. If it is a program of PyTorch's, "
                "load it and call plait.optimize in the job that has its process groups."
            )
        if _BYTECODE in data:
            return self._artifact(data)
        return self.text(read_text(io.BytesIO(data), self.source, len(data))[0]).encode()

    def text(self, text: str) -> str:
        printed, lines_before = [], 0
        for part in _DIVIDER.split(text.removeprefix("\ufeff").replace("\r\n", "\n")):
            padded = "\n" * lines_before + part  # So that lines are those of the whole file.
            lines_before += part.count("\n")
            module = parsing.parse(padded, self.source)
            if parsing.is_versioned(module):
                module = parsing.unversioned(padded, self.source)
            if body(module.operation) or len(module.operation.attributes):
                printed.append(str(self._run(module)))
        if not printed:
            raise ValueError(f"{self.source} has no operations")
        return "\n// -----\n\n".join(printed)

    def exported(self, exported: jax.export.Exported) -> jax.export.Exported:
        module = self._module_for(exported.mlir_module_serialized, exported.nr_devices)
        result = dataclasses.replace(exported, mlir_module_serialized=module)
        if not exported.has_vjp():
            return result
        # JAX may not have traced the derivative yet, so that waits until it is wanted.
        later = _Job(self.source, None, False)
        return _compat.with_vjp(result, lambda: later.exported(exported.vjp()))

    def _artifact(self, data: bytes) -> bytes:
        artifact = Artifact(data, self.source)
        if self.as_text:
            return self._module_for(*artifact.exports[0])
        for order, export in enumerate(artifact.exports):
            artifact.replace(order, self._module_for(*export))
        return bytes(artifact.data)

    def _module_for(self, module: bytes, devices: int) -> bytes:
        if self.devices not in (None, devices):
            raise miscount(self.devices, devices)
        return dataclasses.replace(self, devices=devices).bytecode(module)

    def bytecode(self, data: bytes) -> bytes:
        module = parsing.parse(data, self.source)
        if is_portable := parsing.is_versioned(module):
            module = parsing.unversioned(data, self.source)
        self._run(module)
        if self.as_text:
            return str(module).encode()
        if is_portable:
            # Whoever could read the old artifact can read the new one.
            version = stablehlo.get_current_version()
            if found := _PRODUCER.search(data, 0, 64):
                version = stablehlo.get_smaller_version(version, found[1].decode())
            return stablehlo.serialize_portable_artifact(module, version, True)
        module.operation.write_bytecode(written := io.BytesIO())
        return written.getvalue()

    def _run(self, module: ir.Module) -> ir.Module:
        sites = run_passes(module.operation, self.devices, unshards=True)
        self.findings += [site.finding() for site in sites]
        return module
