"""The operators in NumPy and float64, to check kernels against. No call falls back to them."""

from typing import Any

import numpy as np

_PRECISION = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53, "float8_e4m3fn": 4}


def values(array: Any) -> np.ndarray:
    """A copy on the host, as float64 or int64."""
    if hasattr(array, "is_floating_point"):
        tensor = array.detach().cpu()
        array = (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    array = np.asarray(array)
    return array.astype(np.int64 if array.dtype.kind in "iub" else np.float64)


def assert_rounded(result: Any, exact: np.ndarray, scale: float = 1.0) -> None:
    """`result` must be `exact` rounded once, after arithmetic on terms of about size `scale`."""
    dtype = str(result.dtype).removeprefix("torch.")
    arithmetic = 2.0 ** -_PRECISION["float64" if dtype == "float64" else "float32"]
    rounding = 2.0 ** -_PRECISION[dtype]
    subnormal = {"float16": 2.0**-25, "float8_e4m3fn": 2.0**-10}.get(dtype, 0.0)
    tolerance = 32 * arithmetic * scale + subnormal
    np.testing.assert_allclose(values(result), exact, rtol=rounding, atol=tolerance, strict=True)
