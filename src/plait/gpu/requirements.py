"""What compiling a kernel needs."""

_OLDEST_TRITON = 3, 6


def require_triton() -> None:
    try:
        import triton
    except ImportError:
        raise ModuleNotFoundError("Triton is missing: `pip install 'plait[gpu]'`") from None
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        oldest = ".".join(map(str, _OLDEST_TRITON))
        raise ModuleNotFoundError(
            f"kernels need Triton {oldest} or later, not {triton.__version__}"
        )
