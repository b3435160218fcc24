"""Layer tables: SCALE-Sim's, whose columns go by position, and ours, whose columns have names."""

import re
import warnings
from collections.abc import Mapping, Sequence

from npusim import ops
from npusim.base import limits
from npusim.base.csvfile import SUMS, column_name, read_rows, whole_number
from npusim.base.errors import ArgumentError, shown, unknown, whole
from npusim.base.files import PathLike
from npusim.isa.dtypes import FLOATS, canonical
from npusim.ops.arguments import pad_pairs, per_axis
from npusim.ops.op import Op
from npusim.ops.strides import Sizes

from .model import Model
from .table_columns import CONV, GEMM, Columns, columns_of, is_header
from .table_model import TableLayer, table_model

VERSION = 1
_OPS = ("conv", "conv_transpose", "maxpool", "linear")
_WORDS = {
    "yes": True,
    "true": True,
    "y": True,
    "1": True,
    "no": False,
    "false": False,
    "n": False,
    "0": False,
}


def read_table(path: PathLike, batch: int | None, dtype: str | None) -> Model:
    layers: list[TableLayer] = []
    columns: Columns | None = None
    header: list[str] = []
    header_line = line = 1
    for line, cells in _counted_rows(path):
        try:
            numbers = sum(bool(re.fullmatch(r"[-+\d.,x ]*\d", cell)) for cell in cells[1:])
            if _is_section(cells) and (columns or is_header(header, 0)):
                continue
            if not columns and numbers < 3 and not is_header(header, numbers):
                header, header_line = cells, line  # a title, or the header
                continue
            if not columns:
                line, data_line = header_line, line
                columns = columns_of(header, cells, numbers)
                line = data_line
            if columns.ours and len(cells) > len(columns.names):
                raise ArgumentError(
                    f"the row has {len(cells)} cells, but the header has {len(columns.names)}"
                )
            _warn_of_sparsity(path, cells[1:])
            named = dict(zip(columns.names, cells, strict=False))
            row = _Row(named, f"layer{len(layers)}", batch, dtype)
            read = (
                row.named if columns.ours else row.product if "m" in columns.names else row.scalesim
            )
            layers.append(read())
        except ArgumentError as error:
            raise ArgumentError(f"{path}, line {line}: {error}") from None
    if not layers:
        raise ArgumentError(
            f"{path}, line {line}: there is no layer; a row is {', '.join(CONV)}, or "
            f"{', '.join(GEMM)}"
        )
    return table_model(layers)


def _counted_rows(path: PathLike) -> list[tuple[int, list[str]]]:
    """Layers are counted first, as making one takes many times as long as reading its row."""
    rows = []
    layers = 0
    for line, cells in read_rows(path, limits.TABLE_FILE_BYTES):
        rows.append((line, cells))
        layers += any(whole_number(cell) is not None for cell in cells)
        if layers > limits.LAYERS:
            raise ArgumentError(
                f"{path}, line {line}: a table has at most {limits.LAYERS:,} layers; split it"
            )
    return rows


def _is_section(cells: Sequence[str]) -> bool:
    """A name alone. One with many numbers is a layer whose separators were not understood."""
    return not any(cells[1:]) and len(re.findall(r"[|:;\s]\d+(?=[|:;\s]|$)", cells[0])) < 3


def _warn_of_sparsity(path: PathLike, cells: Sequence[str]) -> None:
    for ratio in filter(None, (re.fullmatch(r"(\d+) ?: ?(\d+)", cell) for cell in cells)):
        if ratio[1] != ratio[2]:
            warnings.warn(
                f"{path} has a sparsity of {shown(ratio[0])}, but layers are timed as dense",
                stacklevel=2,
            )


class _Row:
    def __init__(
        self, cells: Mapping[str, str], name: str, batch: int | None, dtype: str | None
    ) -> None:
        self.cells = {column: cell for column, cell in cells.items() if cell}
        self.name = self.cells.get("name", name)
        if column_name(self.name) in SUMS:
            raise ArgumentError(
                f"{shown(self.name)} looks like a row of sums; remove it, or rename the layer"
            )
        self.batch = batch or self.number("batch", 1)
        self.dtype = dtype or canonical(self.cells.get("type", "float16"), "type", FLOATS)

    def number(self, column: str, default: int | None = None) -> int:
        if column not in self.cells:
            if default is None:
                raise ArgumentError(
                    f"{column} is missing, but must be a whole number of at least 1"
                )
            return default
        value = whole_number(self.cells[column])
        return whole(column, self.cells[column] if value is None else value, 1)

    def numbers(self, column: str, default: int, least: int = 1) -> tuple[int, ...]:
        """One number for both axes, or several joined by x."""
        words = re.split(r"\s*[x×]\s*", self.cells.get(column, str(default)).lower())
        return tuple(
            whole(column, word if (n := whole_number(word)) is None else n, least) for word in words
        )

    def switch(self, column: str, default: bool) -> bool:
        word = self.cells.get(column, str(default)).lower().removesuffix(".0")
        if word not in _WORDS:
            raise ArgumentError(f"{column} is {shown(word)}, but must be yes or no")
        return _WORDS[word]

    def _layer(self, op: Op, x: Sizes, w: Sizes = (), bias: int = 0) -> TableLayer:
        layer = TableLayer(self.name, op, self.dtype, x, w, bias, self.switch("dx", True))
        layer.result  # noqa: B018 (refuses a kernel larger than its input, while the line is known)
        return layer

    def product(self) -> TableLayer:
        m, n, k = map(self.number, "mnk")
        bias = n * self.switch("bias", False)
        return self._layer(ops.MatMul(transpose_b=True), (m * self.batch, k), (n, k), bias)

    def scalesim(self) -> TableLayer:
        height, width, kernel_h, kernel_w, channels, filters, stride = map(self.number, CONV[1:])
        if kernel_h > height or kernel_w > width:
            raise ArgumentError(
                f"the filter is {kernel_h}x{kernel_w}, but must fit the {height}x{width} input"
            )
        if (kernel_h, kernel_w, channels, stride) == (1, width, 1, 1):  # its way to write a matmul
            x = (height * self.batch, width)
            return self._layer(ops.MatMul(transpose_b=True), x, (filters, width))
        groups = channels if "DP" in self.name else 1
        if groups > 1 and not re.search(r"(?<![A-Z])DP(?![A-Za-z])", self.name):
            warnings.warn(
                f"the DP in {shown(self.name)} makes it depthwise, as in SCALE-Sim; if it is not, "
                "rename it",
                stacklevel=2,
            )
        if groups < channels and re.search(r"(?<![a-zA-Z])[Dd]p|[Dd]p(?![a-zA-Z])", self.name):
            warnings.warn(
                f"{shown(self.name)} is not depthwise: as in SCALE-Sim, that takes DP in capitals",
                stacklevel=2,
            )
        filters = filters if filters == channels else filters * groups
        # SCALE-Sim rounds the output size up, which is padding at the far ends.
        padding = (0, (kernel_h - height) % stride, 0, (kernel_w - width) % stride)
        return self._layer(
            ops.Convolution(stride, padding, groups=groups),
            (self.batch, channels, height, width),
            (filters, channels // groups, kernel_h, kernel_w),
        )

    def named(self) -> TableLayer:
        if self.number("version", VERSION) != VERSION:
            raise ArgumentError(
                f"version is {shown(self.cells['version'])}, but this npusim reads {VERSION}"
            )
        kind = column_name(self.cells.get("op", "linear" if "m" in self.cells else "conv"))
        if kind not in _OPS:
            raise unknown("op", self.cells["op"], _OPS)
        if kind == "linear":
            return self.product()
        x = (self.batch, self.number("channels"), self.number("height"), self.number("width"))
        kernel = (
            per_axis("kernel", self.numbers("kernel", 1), 2)
            if "kernel" in self.cells
            else (self.number("kernel_h"), self.number("kernel_w"))
        )
        if kind == "maxpool":
            return self._pool(x, kernel)
        return self._conv(x, kernel, kind == "conv_transpose")

    def _pool(self, x: Sizes, kernel: Sizes) -> TableLayer:
        stride = (
            per_axis("stride", self.numbers("stride", 1), 2) if "stride" in self.cells else kernel
        )
        (top, left), (bottom, right) = pad_pairs("padding", self.numbers("padding", 0, 0), 2)
        return self._layer(ops.MaxPool(kernel, stride, (top, bottom, left, right)), x)

    def _conv(self, x: Sizes, kernel: Sizes, transposed: bool) -> TableLayer:
        groups, filters = self.number("groups", 1), self.number("filters")
        if x[1] % groups or filters % groups:
            raise ArgumentError(
                f"groups is {groups}, but must divide the {x[1]} channels and the {filters} filters"
            )
        stride, dilation = self.numbers("stride", 1), self.numbers("dilation", 1)
        pads, extra = self.numbers("padding", 0, 0), self.numbers("output_padding", 0, 0)
        bias = filters * self.switch("bias", False)
        if transposed:
            reverse = ops.ConvolutionTranspose(stride, pads, dilation, groups, output_padding=extra)
            return self._layer(reverse, x, (x[1], filters // groups, *kernel), bias)
        if any(extra):
            raise ArgumentError(f"output_padding is {extra}, but only conv_transpose has one")
        op = ops.Convolution(stride, pads, dilation, groups)
        return self._layer(op, x, (filters, x[1] // groups, *kernel), bias)
