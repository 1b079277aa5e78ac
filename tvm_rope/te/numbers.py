"""Conversions between stored and computed numbers. Each rounds once, to nearest even."""

from tvm import tirx

from .builder import Expr, Machine


def compute_type(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def u32(value: int) -> Expr:
    return tirx.const(value, "uint32")


def widen(stored: Expr, dtype: str, machine: Machine, compute: str = "float32") -> Expr:
    """A stored value of type `dtype` as a `compute` number."""
    if dtype == "bfloat16" and not machine.native_bfloat16:
        stored = tirx.reinterpret("float32", stored.astype("uint32") << u32(16))
    elif dtype in ("bfloat16", "float16"):
        stored = stored.astype("float32")
    return stored.astype(compute)


def narrow(value: Expr, dtype: str, machine: Machine) -> Expr:
    """A computed number as stored in an array of `dtype`. `value` is used several times."""
    if dtype == "float8_e4m3fn":
        return _narrow_to_float8(value.astype("float32"))
    if dtype != "bfloat16" or machine.native_bfloat16:
        return value.astype(dtype)
    value = value.astype("float32")
    bits = tirx.reinterpret("uint32", value)
    rounded = bits + u32(0x7FFF) + ((bits >> u32(16)) & u32(1))
    # Rounding could carry a NaN's payload into its sign and leave a number.
    return (tirx.Select(tirx.isnan(value), u32(0x7FC00000), rounded) >> u32(16)).astype("uint16")


def _narrow_to_float8(value: Expr) -> Expr:
    """e4m3 has no infinity: finite values saturate at 448, and the others become NaN."""
    bits = tirx.reinterpret("uint32", value)
    magnitude = bits & u32(0x7FFFFFFF)
    capped = tirx.min(magnitude, u32(0x43E00000))
    rebiased = capped + u32((0x7FFFF - (120 << 23)) % 2**32)
    normal = (rebiased + ((capped >> u32(20)) & u32(1))) >> u32(20)
    # Beside 2^14, a float32's last place is worth 2^-9: the adder rounds to e4m3's subnormals.
    aligned = tirx.reinterpret("float32", capped) + tirx.const(2.0**14, "float32")
    subnormal = tirx.reinterpret("uint32", aligned) & u32(0xF)
    code = tirx.Select(capped < u32(121 << 23), subnormal, normal)
    code = tirx.Select(magnitude >= u32(0x7F800000), u32(0x7F), code)
    return (code | ((bits >> u32(24)) & u32(0x80))).astype("uint8")
