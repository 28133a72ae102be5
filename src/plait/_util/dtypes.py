"""Element types, as any library names them."""

from typing import Any

import numpy as np


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    """Also takes PyTorch's types, and the names of ml_dtypes'."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    try:
        return np.dtype(dtype)  # type: ignore[no-any-return]
    except TypeError:
        import ml_dtypes  # noqa: F401  (Importing it teaches NumPy their names.)

        return np.dtype(dtype)  # type: ignore[no-any-return]
