"""MUNGE, by which a cluster knows its users, as a sealed envelope from a user to that same user."""

import ctypes
import os
from contextlib import suppress
from functools import cache

_OPT_UID_RESTRICTION = 9


@cache
def _library() -> ctypes.CDLL | None:
    with suppress(OSError):
        library = ctypes.CDLL("libmunge.so.2")
        library.munge_ctx_create.restype = ctypes.c_void_p
        return library
    return None


def seal(payload: bytes) -> bytes | None:
    """An encrypted credential that only this user can open, or None where MUNGE does not run."""
    if not (library := _library()):
        return None
    context, credential = ctypes.c_void_p(library.munge_ctx_create()), ctypes.c_char_p()
    failed = library.munge_ctx_set(
        context, _OPT_UID_RESTRICTION, ctypes.c_uint32(os.geteuid())
    ) or library.munge_encode(ctypes.byref(credential), context, payload, len(payload))
    sealed = None if failed else credential.value
    ctypes.CDLL(None).free(credential)
    library.munge_ctx_destroy(context)
    return sealed


def unseal(credential: bytes) -> bytes | None:
    """The payload, if this user has sealed it. MUNGE opens a credential only once on a host."""
    if not (library := _library()):
        return None
    payload, length, user = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_uint32()
    results = map(ctypes.byref, (payload, length, user))
    failed = library.munge_decode(credential, None, *results, None)
    inner = ctypes.string_at(payload, length.value) if payload else b""
    ctypes.CDLL(None).free(payload)
    return None if failed or user.value != os.geteuid() else inner
