"""A picture of where a tensor's elements lie in memory."""

from math import prod
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from npusim.base.figures import finished, new_figure
from npusim.base.files import PathLike

from .dtypes import Array
from .spec import ACTIVATION_FORMATS, N0, WEIGHT_FORMATS, TensorSpec, packing

_MOST_ROWS, _MOST_COLUMNS = 64, 96  # that are drawn


class _Matrix(NamedTuple):
    """The first matrix of a tensor, as the cube sees it, with its padding."""

    shape: tuple[int, int]
    down: str
    across: str


def plot_layout(spec: TensorSpec, path: PathLike | None) -> Figure | None:
    matrix = _matrix(spec)
    height, width = min(matrix.shape[0], _MOST_ROWS), min(matrix.shape[1], _MOST_COLUMNS)
    figure = new_figure(path, 6.4, min(1.2 + 5.6 * height / max(width, 1), 4.6))
    axes = figure.subplots()
    row, column = np.mgrid[:height, :width]
    block, lane = np.divmod(column, spec.c0 if spec.is_fractal else max(matrix.shape[1], 1))
    pitch = spec.c0 if spec.is_fractal else matrix.shape[1]
    offsets = ((block * matrix.shape[0] + row) * pitch + lane) * spec.itemsize
    if offsets.size:
        order = np.unique(offsets, return_inverse=True)[1].reshape(offsets.shape)
        shown = np.ma.masked_where(_is_padding(spec, row, column), order)
        axes.set_facecolor("#e2e2e2")
        axes.imshow(shown, cmap="YlGnBu", vmin=-order.size / 8, vmax=order.size * 1.6)
        _mark(axes, offsets, (N0, spec.c0) if spec.is_fractal else (-(-height // 8), width), spec)
    part = "" if (height, width) == matrix.shape else f" The first {height}×{width} are drawn."
    axes.set_title(
        f"{spec.format} {spec.shape} is stored as {spec.storage_shape}\n"
        f"Darker lies later; numbers are byte offsets; grey is padding.{part}",
        fontsize=9,
    )
    axes.set(xlabel=matrix.across, ylabel=matrix.down)
    return finished(figure, path)


def _matrix(spec: TensorSpec) -> _Matrix:
    stored, c0 = spec.storage_shape, spec.c0
    if not spec.is_fractal:
        rows, columns = (1, 1, *stored)[-2:]
        return _Matrix((rows, columns), "the axis before the last", "the last axis")
    shape = prod(stored[-3:-1]), stored[-4] * c0
    if spec.format in ACTIVATION_FORMATS.values():
        return _Matrix(shape, "pixel of one image (H × W)", f"channel, in blocks of C0 = {c0}")
    if spec.format == "FRACTAL_NZ":
        return _Matrix(shape, "row", f"column, in blocks of C0 = {c0}")
    if spec.format == "FRACTAL_Z_C04":
        return _Matrix(shape, "output channel", "4 input channels for each tap")
    return _Matrix(shape, "output channel", f"C0 = {c0} input channels for each tap in turn")


def _is_padding(spec: TensorSpec, row: Array, column: Array) -> Array:
    shape, c0 = spec.shape, spec.c0
    if spec.format in ACTIVATION_FORMATS.values():
        holds = column < shape[1]
    elif spec.format == "FRACTAL_NZ":
        holds = (row < shape[-2]) & (column < shape[-1])
    elif spec.format == "FRACTAL_Z_C04":
        holds = (row < shape[0]) & (column % 4 < shape[1]) & (column // 4 < prod(shape[2:]))
    elif spec.format in WEIGHT_FORMATS.values():
        together, _, c1, _ = packing(spec)
        channel = column // c0 // prod(shape[-2:]) % c1 * c0 + column % c0
        group = row // (shape[0] // spec.groups)
        holds = (group == channel // shape[1]) & (group < together)
    else:
        holds = row >= 0
    return ~holds


def _mark(axes: Axes, offsets: Array, piece: tuple[int, int], spec: TensorSpec) -> None:
    """Each fractal, or some rows of a plain tensor, with the byte at which it starts."""
    for row in range(0, offsets.shape[0], piece[0]):
        for column in range(0, offsets.shape[1], piece[1]):
            label = f" {offsets[row, column]:,}"
            axes.text(column - 0.5, row, label, va="top" if spec.is_fractal else "center", size=8)
    if spec.is_fractal:
        for place, size, draw in ((0, piece[0], axes.axhline), (1, piece[1], axes.axvline)):
            for edge in range(size, offsets.shape[place], size):
                draw(edge - 0.5, color="black", linewidth=0.9)
        axes.set_yticks(range(0, offsets.shape[0], piece[0]))
        axes.set_xticks(range(0, offsets.shape[1], piece[1]))
