"""TensorSpec: a tensor's shape, type and layout, without its values."""

from base64 import b64encode
from dataclasses import dataclass
from math import lcm, prod
from typing import Any, NamedTuple

from npusim.base import limits, markup
from npusim.base.errors import ArgumentError, shown, unknown, whole
from npusim.base.files import PathLike

from . import dtypes

BLOCK = 32  # bytes in a row of a fractal, and the unit of every on-chip address
N0 = 16  # rows in a fractal
FRACTAL = N0 * BLOCK

CHANNELS_FIRST = {3: "NCL", 4: "NCHW", 5: "NCDHW"}
# For each axis of the array, the channels-first axis that it holds.
CHANNELS_LAST = {"NHWC": (0, 2, 3, 1), "NDHWC": (0, 2, 3, 4, 1), "DHWCN": (2, 3, 4, 1, 0)}
ACTIVATION_FORMATS = {4: "NC1HWC0", 5: "NDC1HWC0"}
WEIGHT_FORMATS = {4: "FRACTAL_Z", 5: "FRACTAL_Z_3D"}
_FRACTAL_RANKS: dict[str, int | None] = {
    **{name: rank for rank, name in [*ACTIVATION_FORMATS.items(), *WEIGHT_FORMATS.items()]},
    "FRACTAL_Z_C04": 4,
    "FRACTAL_NZ": None,
}
_RANKS: dict[str, int | None] = {
    "ND": None,
    **{name: rank for rank, name in CHANNELS_FIRST.items()},
    **{name: len(axes) for name, axes in CHANNELS_LAST.items()},
    **_FRACTAL_RANKS,
}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return -(-a // b) * b


def format_name(format: object) -> str:
    name = str(format).strip().upper()
    if name not in _RANKS:
        raise unknown("format", format, _RANKS)
    return name


class Packing(NamedTuple):
    """How FRACTAL_Z lays several groups along the diagonal of one matrix."""

    per_block: int  # E
    blocks: int  # G
    c1: int
    n1: int


@dataclass(frozen=True, init=False, repr=False)
class TensorSpec:
    """A tensor without values.

    In a plain format `shape` is the array's. In a fractal format it is the logical
    channels-first shape, and `storage_shape` is the array's. `groups` is for grouped
    FRACTAL_Z. `c0` is 32 bytes of elements, except in a float32 filter gradient, which
    keeps the C0 of its inputs.
    """

    shape: tuple[int, ...]
    dtype: str
    format: str
    groups: int
    c0: int

    def __init__(
        self,
        shape: object,
        dtype: object,
        format: str | None = None,
        *,
        groups: int = 1,
        c0: int | None = None,
    ) -> None:
        if not isinstance(shape, tuple | list):
            raise ArgumentError(f"shape is {shown(shape)}, but must be a tuple of sizes")
        if len(shape) > limits.RANK:
            raise ArgumentError(f"shape has {len(shape)} axes; the limit is {limits.RANK}")
        sizes = tuple(
            n if type(n) is int and 0 <= n < 2**48 else whole(f"a size in {shown(shape)}", n)
            for n in shape
        )
        dtype = dtypes.canonical(dtype)
        format = CHANNELS_FIRST.get(len(sizes), "ND") if format is None else format_name(format)
        native = BLOCK // dtypes.SIZES[dtype]
        vars(self).update(
            shape=sizes,
            dtype=dtype,
            format=format,
            groups=whole("groups", groups, 1) if format in WEIGHT_FORMATS.values() else 1,
            c0=native if c0 is None or format not in _FRACTAL_RANKS else whole("c0", c0, 1),
        )
        self._validate()

    def _validate(self) -> None:
        rank = _RANKS[self.format]
        if rank not in (None, len(self.shape)):
            raise ArgumentError(f"{self.format} needs {rank} axes, but shape is {self.shape}")
        if self.format == "FRACTAL_NZ" and len(self.shape) < 2:
            raise ArgumentError(f"FRACTAL_NZ needs at least 2 axes, but shape is {self.shape}")
        if self.format == "FRACTAL_Z_C04" and self.shape[1] > 4:
            raise ArgumentError(f"FRACTAL_Z_C04 takes up to 4 input channels, not {self.shape[1]}")
        if self.groups > 1 and self.shape[0] % self.groups:
            raise ArgumentError(
                f"groups is {self.groups}, but must divide the {self.shape[0]} output channels"
            )
        if self.is_fractal and self.itemsize > 4 and self.c0 * self.itemsize == BLOCK:
            raise ArgumentError(
                f"{self.dtype} has no fractal layout, such as {self.format}; keep it plain, or "
                "cast it to int32"
            )
        if self.is_fractal and self.c0 not in (8, 16, 32):
            raise ArgumentError(f"c0 is {self.c0}, but must be 8, 16 or 32")

    def __repr__(self) -> str:
        extra = f", groups={self.groups}" if self.groups > 1 else ""
        extra += f", c0={self.c0}" if self.c0 * self.itemsize != BLOCK else ""
        return f"TensorSpec({self.shape}, {self.dtype!r}, {self.format!r}{extra})"

    def plot(self, path: PathLike | None = None) -> Any:
        """Draw its layout into a .png, .svg or .pdf file, or give the figure."""
        from .layout_picture import plot_layout  # matplotlib is slow to import

        return plot_layout(self, path)

    def _repr_html_(self) -> str:
        row = self.shape, self.dtype, self.format, self.storage_shape, f"{self.nbytes:,}"
        facts = markup.table("TensorSpec", ["shape", "type", "format", "stored as", "bytes"], [row])
        if not self.is_fractal:
            return facts
        image = b64encode(self.plot()._repr_png_()).decode()
        return f'{facts}<img alt="its layout" src="data:image/png;base64,{image}">'

    @property
    def is_fractal(self) -> bool:
        return self.format in _FRACTAL_RANKS

    @property
    def itemsize(self) -> int:
        return dtypes.SIZES[self.dtype]

    @property
    def nbytes(self) -> int:
        return prod(self.storage_shape) * self.itemsize

    @property
    def storage_shape(self) -> tuple[int, ...]:
        """The shape of the array that holds the tensor."""
        shape, c0 = self.shape, self.c0
        if self.format in ACTIVATION_FORMATS.values():
            return (shape[0], *shape[2:-2], ceil_div(shape[1], c0), *shape[-2:], c0)
        if self.format in WEIGHT_FORMATS.values():
            _, blocks, c1, n1 = packing(self)
            return (blocks * c1 * prod(shape[2:]), n1, N0, c0)
        if self.format == "FRACTAL_Z_C04":
            return (ceil_div(prod(shape[2:]) * 4, c0), ceil_div(shape[0], N0), N0, c0)
        if self.format == "FRACTAL_NZ":
            return (*shape[:-2], ceil_div(shape[-1], c0), ceil_div(shape[-2], N0), N0, c0)
        return shape


def packing(spec: TensorSpec) -> Packing:
    co, ci = spec.shape[0] // spec.groups, spec.shape[1]
    fill = lcm(lcm(ci, spec.c0) // ci, lcm(co, N0) // co) if ci and co else 1
    e = min(fill, spec.groups)
    return Packing(e, ceil_div(spec.groups, e), ceil_div(e * ci, spec.c0), ceil_div(e * co, N0))


def logical_shape(spec: TensorSpec) -> tuple[int, ...]:
    """The channels-first shape, whatever the format."""
    axes = CHANNELS_LAST.get(spec.format)
    return tuple(spec.shape[axes.index(i)] for i in range(len(axes))) if axes else spec.shape


def from_logical(
    shape: tuple[int, ...], dtype: str, format: str | None, groups: int = 1, c0: int | None = None
) -> TensorSpec:
    """The spec of a tensor with this channels-first shape."""
    axes = CHANNELS_LAST.get(format or "")
    if axes and len(axes) == len(shape):
        shape = tuple(shape[i] for i in axes)
    return TensorSpec(shape, dtype, format, groups=groups, c0=c0)
