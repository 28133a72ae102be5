"""The engine's description of XLA's interface, against the header that jaxlib installs."""

import os
import subprocess
from pathlib import Path

import jax.ffi

NATIVE = Path(__file__).parents[3] / "native"

# Each of our structures, XLA's name for it, and the members that the handler touches.
HEAD = {"head.size": "struct_size", "head.extension": "extension_start"}
LISTS = {"count": "size", "kinds": "types"}
STRUCTURES = [
    ("Extension", "Extension_Base", {"size": "struct_size", "type": "type", "next": "next"}),
    ("Version", "Api_Version", HEAD | {"major": "major_version", "minor": "minor_version"}),
    ("Metadata", "Metadata", {"version": "api_version", "traits": "traits"}),
    ("MetadataRequest", "Metadata_Extension", {"metadata": "metadata"}),
    ("Buffer", "Buffer", {"data": "data"}),
    ("Buffers", "Args", LISTS | {"items": "args"}),
    ("Buffers", "Rets", LISTS | {"items": "rets"}),
    ("Scalar", "Scalar", {"value": "value"}),
    ("Attributes", "Attrs", LISTS | {"items": "attrs"}),
    ("NewError", "Error_Create_Args", HEAD | {"message": "message", "code": "errc"}),
    ("FutureArguments", "Future_Create_Args", HEAD | {"future": "future"}),
    ("FutureArguments", "Future_SetAvailable_Args", HEAD | {"future": "future"}),
    ("FutureArguments", "Future_SetError_Args", HEAD | {"future": "future", "error": "error"}),
    (
        "Api",
        "Api",
        {
            "create_error": "XLA_FFI_Error_Create",
            "create_future": "XLA_FFI_Future_Create",
            "fulfil_future": "XLA_FFI_Future_SetAvailable",
            "fail_future": "XLA_FFI_Future_SetError",
        },
    ),
    (
        "CallFrame",
        "CallFrame",
        HEAD
        | {"api": "api", "operands": "args", "results": "rets"}
        | {"attributes": "attrs", "future": "future"},
    ),
]
CLAIMS = [
    "kMajorVersion == XLA_FFI_API_MAJOR",
    "kMinorVersion <= XLA_FFI_API_MINOR",
    "kMetadata == XLA_FFI_Extension_Metadata",
    "kAborted == XLA_FFI_Error_Code_ABORTED",
]


def test_layouts_agree():
    claims = list(CLAIMS)
    for ours, theirs, members in STRUCTURES:
        for our, their in members.items():
            claims.append(f"offsetof({ours}, {our}) == offsetof(XLA_FFI_{theirs}, {their})")
            claims.append(f"sizeof({ours}::{our}) == sizeof(XLA_FFI_{theirs}::{their})")
    source = [
        '#include "bindings/xla/ffi.h"',
        '#include "xla/ffi/api/c_api.h"',
        "using namespace plait::xla;",
        *(f"static_assert({claim});" for claim in claims),
    ]
    headers = [f"-I{NATIVE}", "-isystem", jax.ffi.include_dir()]
    command = [os.getenv("CXX", "c++"), "-std=c++20", "-fsyntax-only", *headers, "-xc++", "-"]
    done = subprocess.run(
        command, input="\n".join(source), text=True, capture_output=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
