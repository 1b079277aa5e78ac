"""RoPE's angle stages: fetch what a row holds, then turn it into a cosine and a sine."""

from tvm import tirx

from ..spec.rope import ANGLE_ARRAYS, SECTION_PREFIXES
from .builder import Buffer, Expr, let, store, when
from .numbers import compute_type, u32, widen
from .rope_coordinates import Coordinates
from .rope_positions import Rows
from .trigonometry import cos_sin, phase_of_radians, pick


def define_angles(at: Coordinates, positions: Rows) -> tuple[Buffer, Buffer]:
    """Cosines and sines over (token, section, member, pair); per pair there is one member."""
    spec, kernel, angles = at.spec, at.kernel, at.spec.angles[0]
    shape = [at.tokens, spec.sections, *at.order(2 if angles.per_channel else 1, spec.pairs)]
    sections = [_declare(at, section) for section in range(spec.sections)]
    source_type = angles.arrays[0].dtype
    tabled = angles.kind in ("table", "packed")
    fetched = [kernel.scratch(f"fetched{i}", shape, source_type) for i in range(1 + tabled)]
    cos, sin = (kernel.scratch(name, shape, at.compute) for name in ("cosine", "sine"))
    if angles.kind == "frequencies":
        names = [f"{prefix}attention_factor" for prefix in SECTION_PREFIXES[: spec.sections]]
        factors = [kernel.scalar(name, at.compute) for name in names]

    def by_row(section: Expr, pair: Expr, values: list[Expr]) -> Expr:
        """Of one value per row, the one that this pair uses."""
        if not spec.positions.axes:
            return pick(section, values)
        result = values[0]
        for axis, value in enumerate(values[1:], 1):
            result = tirx.Select(_on_axis(pair, axis, spec.positions.axes), value, result)
        return result

    def fetch(t: Expr, section: Expr, *inner: Expr) -> None:
        member, pair = at.order(*inner)
        column = at.rotary_channel(member, pair) if angles.per_channel else pair
        lead = [at.token(t)[0]] if angles.per_token else []
        for number, arrays in enumerate(sections):
            with when(at.rotates(pair)), when(section == number if spec.sections > 1 else True):
                for part, buffer in enumerate(fetched):
                    array, shift = (
                        (arrays[0], part * at.half) if len(arrays) == 1 else (arrays[part], 0)
                    )
                    if angles.kind == "frequencies":
                        value = array[column]
                    elif spec.positions.axes:
                        options = [array[row[t], shift + column] for row in positions.rows]
                        value = by_row(section, pair, options)
                    else:
                        value = array[(*lead, positions.rows[number][t], shift + column)]
                    store(buffer, [t, section, *inner], value)

    def angle(t: Expr, section: Expr, *inner: Expr) -> None:
        here, (_, pair) = (t, section, *inner), at.order(*inner)
        gain = positions.gain[t]
        with when(at.rotates(pair)):
            if tabled:
                values = [
                    widen(part[here], source_type, kernel.machine, at.compute) for part in fetched
                ]
            elif angles.kind == "radians":
                exact = compute_type(source_type)
                radians = widen(fetched[0][here], source_type, kernel.machine, exact)
                values = list(cos_sin(phase_of_radians(radians, exact, at.compute), at.compute))
                gain = let(
                    tirx.Select(
                        _is_finite(radians, exact), gain, tirx.const(float("nan"), at.compute)
                    )
                )
            else:
                position = by_row(section, pair, [row[t] for row in positions.rows])
                values = list(cos_sin(position.astype("uint64") * fetched[0][here], at.compute))
                values = [value * pick(section, factors) for value in values]
            store(cos, here, values[0] * gain)
            store(sin, here, values[1])

    kernel.stage("fetch", shape, fetch)
    kernel.stage("angle", shape, angle)
    return cos, sin


def _declare(at: Coordinates, section: int) -> list[Buffer]:
    angles, prefix = at.spec.angles[section], SECTION_PREFIXES[section]
    shape = [at.spec.rotary_dim if angles.per_channel or angles.kind == "packed" else at.half]
    if angles.kind != "frequencies":
        shape.insert(0, at.kernel.scalar(f"{prefix}rows"))
    if angles.per_token:
        shape.insert(0, at.token_shape[0])
    return [
        at.kernel.array(prefix + name, array, shape)
        for name, array in zip(ANGLE_ARRAYS[angles.kind], angles.arrays, strict=True)
    ]


def _on_axis(pair: Expr, axis: int, axes: tuple[int, ...]) -> Expr:
    """Whether `axes[pair] == axis`, from bit masks, which cost no memory access."""
    mask = sum(1 << index for index, owner in enumerate(axes) if owner == axis)
    words = [u32(mask >> start & 0xFFFFFFFF) for start in range(0, len(axes), 32)]
    pair = pair.astype("uint32")
    return (pick(pair >> u32(5), words) >> (pair & u32(31))) & u32(1) == u32(1)


def _is_finite(value: Expr, dtype: str) -> Expr:
    return tirx.abs(value) <= tirx.max_value(dtype)
