"""Tiles that the vector unit makes without maths: transposes, slices and counting numbers."""

from collections.abc import Sequence

from npusim.isa.dtypes import SIZES
from npusim.isa.instructions import Instruction, Vdup, Vtranspose
from npusim.isa.spec import BLOCK, ceil_div

from ..compiler.expr import Expr, Permuted, Sliced
from ..compiler.forms import WORDS
from ..legalise import needs_scratch
from .vector_work import UbTile, VectorWork


def is_rearranged(node: Expr) -> bool:
    return node.op == "view" and node.rank == 2 and isinstance(node.detail, Sliced | Permuted)


def crosses_rows(node: Expr) -> bool:
    """Whether a row of the result needs another row, so that vector cores cannot split them."""
    if not is_rearranged(node):
        return False
    return not isinstance(node.detail, Sliced) or not _is_in_blocks(node.detail, node.dtype)


def _is_in_blocks(view: Sliced, dtype: str) -> bool:
    return view.axis == 1 and view.part.step == 1 and not view.part.start * SIZES[dtype] % BLOCK


def rearranged(work: VectorWork, node: Expr) -> UbTile:
    source, view = work.in_rows(node.args[0]), node.detail
    if isinstance(view, Permuted):
        return _transposed(work, source)
    if view.axis == 0:
        return _copied(work, source, view.part, range(source.cols))
    if _is_in_blocks(view, node.dtype):
        return _copied(work, source, range(source.rows), view.part)
    # An operand starts on a block, so other columns are cut as rows of the transpose.
    columns = _copied(work, _transposed(work, source), view.part, range(source.rows))
    return _transposed(work, columns)


def _transposed(work: VectorWork, source: UbTile) -> UbTile:
    result = work.new((source.cols, source.rows), source.dtype, "lanes", source.buffer.origin)
    work.needs_scratch |= needs_scratch(work.code.emit.chip, "transpose", source.dtype)

    def emit(_: int) -> Sequence[Instruction]:
        ends = result.buffer.address, source.buffer.address
        return [
            Vtranspose(*ends, source.dtype, source.rows, source.cols, result.pitch, source.pitch)
        ]

    work.add("vector", emit, [source.buffer], [result.buffer], source.buffer.origin)
    return result


def _copied(work: VectorWork, source: UbTile, rows: range, cols: range) -> UbTile:
    size = SIZES[source.dtype]
    result = work.new((len(rows), len(cols)), source.dtype, "lanes", source.buffer.origin)

    def emit(core: int) -> Sequence[Instruction]:
        start = source.buffer.address + rows.start * source.pitch + cols.start * size
        along = ceil_div(len(cols) * size, BLOCK), (BLOCK, BLOCK)
        down = len(work.share(len(rows), core)), (result.pitch, rows.step * source.pitch)
        return work.code.emit.copy(result.buffer.address, start, [along, down]) if down[0] else ()

    work.add("vector", emit, [source.buffer], [result.buffer], source.buffer.origin)
    return result


def ramp(work: VectorWork, shape: Sequence[int]) -> UbTile:
    """0, 1, 2 ... in int32. One block is filled, and additions then double the blocks."""
    is_row = shape[1] > 1
    result = work.new(shape, "int32", "lanes" if is_row else "blocks", "core.indices")

    def emit(core: int) -> Sequence[Instruction]:
        start, rows = result.buffer.address, work.share(shape[0], core)
        blocks, step = (result.pitch // BLOCK, WORDS) if is_row else (len(rows), 1)
        found: list[Instruction] = [
            Vdup(start, float(rows.start + n), "int32", 1, skip=n) for n in range(step * bool(rows))
        ]
        done = 1
        while done < blocks:
            loops = [(min(done, blocks - done), (BLOCK, BLOCK))]
            ends = start + done * BLOCK, start
            found += work.code.emit.arithmetic("adds", "int32", ends, loops, float(done * step))
            done *= 2
        return found

    work.add("vector", emit, (), [result.buffer], "core.indices", late=True)
    return result
