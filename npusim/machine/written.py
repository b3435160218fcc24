"""What an instruction wrote, as a matrix in its type."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from npusim.isa.dtypes import SIZES, Array, numpy_dtype
from npusim.isa.instructions import Fixpipe, Load2d, Load3d, LoadBias, Mmad, Nd2Nz, Vcmp
from npusim.isa.memory import Region
from npusim.isa.spec import BLOCK, N0, TensorSpec, round_up

from .history import bytes_of

_IN_FRACTALS = ("l1", "l0a", "l0b")


class Tile(NamedTuple):
    values: Array
    fractal: tuple[int, int] | None = None  # the rows and columns of one, if it lies in fractals


def own_type(x: Any) -> str | None:
    """The type that it writes, unless it moves bytes whatever they hold."""
    if isinstance(x, Mmad):
        return x.sum_type
    if isinstance(x, LoadBias):
        return "float32"
    return "uint8" if isinstance(x, Vcmp) else getattr(x, "dtype", None)


def tile_of(x: Any, raw: Array, dtype: str, tensor: TensorSpec | None) -> Tile:
    """`tensor` is the one in GM that it reads or writes."""
    region = x.writes()[0]
    dtype = "uint8" if region.nbytes % SIZES[dtype] else dtype
    runs = bytes_of(raw, region).copy().view(numpy_dtype(dtype))
    c0 = BLOCK // SIZES[dtype]
    if isinstance(x, Mmad):
        return Tile(runs.reshape(round_up(x.m, N0), -1), (N0, N0))
    if isinstance(x, Load2d):  # its repeats are further column blocks
        return Tile(_side_by_side(runs.reshape(-1, runs.shape[-1] // c0, c0), region), (N0, c0))
    if isinstance(x, Load3d):
        rows = round_up(x.blocks * c0 if x.transpose else x.rows, N0)
        return Tile(runs.reshape(-1, rows, c0).swapaxes(0, 1).reshape(rows, -1), (N0, c0))
    if isinstance(x, Nd2Nz):
        return Tile(runs.reshape(x.repeats * x.rows, -1), (N0, c0))
    if isinstance(x, Fixpipe) and x.layout == "nz":
        return Tile(runs[..., : x.c0].reshape(x.repeats * x.rows, -1), (N0, x.c0))
    if x.reaches_gm and hasattr(x, "nbytes") and (matrix := _copied_matrix(x, runs, tensor)):
        return matrix
    if x.pipe == "vector" and hasattr(x, "blocks"):
        return Tile(runs.reshape(x.repeats, -1))
    return Tile(runs.reshape(-1, runs.shape[-1]))


def _starts(region: Region) -> Array:
    """Of each run, in the order of the loops."""
    starts = np.array(region.start.offset)
    for count, stride in region.loops:
        starts = starts[..., None] + np.arange(count) * stride
    return starts.reshape(-1)


def _side_by_side(blocks: Array, region: Region) -> Array:
    """Column blocks, in the order in which they lie."""
    return np.concatenate(blocks[np.argsort(_starts(region))], axis=1)


def _copied_matrix(x: Any, runs: Array, tensor: TensorSpec | None) -> Tile | None:
    """If a copy moves rows of fractals: each block of 32 bytes is one, of some column block."""
    source, target = x.reads()[0], x.writes()[0]
    if target.start.memory == "ub" or hasattr(x, "index"):
        return None
    in_gm = target if target.start.memory == "gm" else source
    if tensor and tensor.is_fractal and not in_gm.nbytes % (row := tensor.c0 * tensor.itemsize):
        places = (_starts(in_gm)[:, None] // row + np.arange(in_gm.nbytes // row)).reshape(-1)
        columns, rows = np.divmod(places, _rows_of_a_block(tensor))
        return _matrix(runs.reshape(-1, tensor.c0), rows, columns)
    if target.start.memory in _IN_FRACTALS and target.nbytes == BLOCK:
        places = np.indices([count for count, _ in target.loops]).reshape(2, -1)
        count, stride = target.loops[1]  # the inner loop goes down the rows, or across
        rows, columns = places[::-1] if count > 1 and stride == BLOCK else places
        return _matrix(runs.reshape(-1, runs.shape[-1]), rows, columns)
    return None


def _rows_of_a_block(tensor: TensorSpec) -> int:
    """Pixels of an image, or rows of a matrix with their padding."""
    return prod(tensor.storage_shape[-3:-1])


def _matrix(blocks: Array, rows: Array, columns: Array) -> Tile | None:
    """Unless they leave holes."""
    rows, columns = (np.unique(own, return_inverse=True)[1] for own in (rows, columns))
    shape = rows.max() + 1, columns.max() + 1
    if prod(shape) != len(blocks):
        return None
    matrix = np.zeros((*shape, blocks.shape[1]), blocks.dtype)
    matrix[rows, columns] = blocks
    return Tile(matrix.reshape(shape[0], -1), (N0, blocks.shape[1]))
