"""Replaces the modules in a serialised `jax.export.Exported`, and leaves every other byte.

JAX can rebuild one only where the classes in its signature are registered, and a command line has
none of them.
"""

import struct

import jax.export

from plait.graph.stablehlo import _compat

# A FlatBuffers vector is a length and then its items. A field holds the distance on to that length.
_WORD = struct.Struct("<I")


class Artifact:
    """`exports` are the function and then its derivatives, each as its module and device count."""

    def __init__(self, data: bytes, source: str) -> None:
        self.data = bytearray(data)
        self.exports: list[tuple[bytes, int]] = []
        self._fields: list[int] = []
        read = _compat.export_reader()
        try:
            _check(self.data)
            table = read(data)
            while table is not None:
                module = table.MlirModuleSerializedAsNumpy().tobytes()
                self.exports.append((module, table.NrDevices() or table.NrDevicesShort()))
                self._fields.append(_compat.module_field_position(table))
                table = table.Vjp()
        except ImportError:
            raise
        except Exception as error:  # JAX's reader does not check its input, and may raise anything.
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            raise ValueError(f"{source} cannot be read as jax.export's: {cause}") from None

    def replace(self, order: int, module: bytes) -> None:
        field, room = self._fields[order], len(self.exports[order][0])
        start = field + _WORD.unpack_from(self.data, field)[0]
        self.data[start : start + _WORD.size + room] = bytes(_WORD.size + room)
        if len(module) > room:
            self.data += bytes(-len(self.data) % _WORD.size)
            start = len(self.data)
            _WORD.pack_into(self.data, field, start - field)
        self.data[start : start + _WORD.size + len(module)] = _WORD.pack(len(module)) + module


def _check(data: bytearray) -> None:
    try:
        exported = jax.export.deserialize(data)
        while exported.has_vjp():
            exported = exported.vjp()
    except ValueError as error:
        if "unregistered type" not in str(error):
            raise
