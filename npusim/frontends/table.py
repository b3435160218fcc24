"""Layer tables: SCALE-Sim's, whose columns go by position, and ours, whose columns have names."""

import re
import warnings
from collections.abc import Mapping

from npusim import ops
from npusim.base.csvfile import SUMS, column_name, whole_number
from npusim.base.errors import ArgumentError, shown, unknown, whole
from npusim.base.files import PathLike
from npusim.isa.dtypes import FLOATS, canonical
from npusim.ops.kernels.strides import Sizes
from npusim.ops.operators.arguments import pad_pairs, per_axis
from npusim.ops.operators.op import Op

from .model import Model
from .table_columns import CONV
from .table_model import TableLayer, table_model
from .table_rows import OPS, PLACEHOLDER, layer_rows, on_line

VERSION = 1
# Where a column does not apply to an op, these numbers say no more than an empty cell.
_ONE_IS_NEUTRAL = (
    "height",
    "width",
    "kernel",
    "kernel_h",
    "kernel_w",
    "stride",
    "dilation",
    "groups",
)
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
    for line, cells, columns in layer_rows(path):
        with on_line(path, line):
            row = _Row(cells, f"layer{len(layers)}", batch, dtype)
            if columns.ours:
                layers.append(row.named())
            else:
                layers.append(row.product() if "m" in columns.names else row.scalesim())
    return table_model(layers)


def _missing(column: str) -> ArgumentError:
    return ArgumentError(f"{column} is missing, but must be a whole number of at least 1")


class _Row:
    def __init__(
        self, cells: Mapping[str, str], name: str, batch: int | None, dtype: str | None
    ) -> None:
        self.cells = {column: cell for column, cell in cells.items() if cell}
        self.read = {"name", "op", "batch", "type"}  # an argument may replace the last two
        self.name = self.cells.get("name", name)
        if column_name(self.name) in SUMS:
            raise ArgumentError(
                f"{shown(self.name)} looks like a row of sums; remove it, or rename the layer"
            )
        self.batch = batch or self.number("batch", 1)
        self.dtype = dtype or canonical(self.cells.get("type", "float16"), "type", FLOATS)

    def number(self, column: str, default: int | None = None) -> int:
        self.read.add(column)
        if column not in self.cells:
            if default is None:
                raise _missing(column)
            return default
        value = whole_number(self.cells[column])
        return whole(column, self.cells[column] if value is None else value, 1)

    def numbers(self, column: str, default: int, least: int = 1) -> tuple[int, ...]:
        """One number for both axes, or several: 3x5, or (3, 5) as Python prints them."""
        self.read.add(column)
        cell = self.cells.get(column, str(default)).lower()
        if not least and re.fullmatch(r"[1-9]\d*,0", cell) and not self._has_decimal_commas():
            raise ArgumentError(
                f"{column} is {shown(cell)}, which is one number or two; write {cell[:-2]} or "
                f"{cell[:-2]}x0"
            )
        inner = re.fullmatch(r"\((.+?),?\)|\[(.+)\]", cell)
        words = re.split(r"\s*[x×*,]\s*|\s+", (inner[1] or inner[2]).strip() if inner else cell)
        if whole_number(cell) is not None:
            words = [cell]
        return tuple(
            whole(column, word if (n := whole_number(word)) is None else n, least) for word in words
        )

    def _has_decimal_commas(self) -> bool:
        others = (cell for column, cell in self.cells.items() if "padding" not in column)
        return any(re.fullmatch(r"\d+,0", cell) for cell in others)

    def switch(self, column: str, default: bool) -> bool:
        self.read.add(column)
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
        height, width, kernel_h, kernel_w, channels, filters = map(self.number, CONV[1:-1])
        strides = self._pair("stride")
        if kernel_h > height or kernel_w > width:
            raise ArgumentError(
                f"the filter is {kernel_h}x{kernel_w}, but must fit the {height}x{width} input"
            )
        if (kernel_h, kernel_w, channels, *strides) == (
            1,
            width,
            1,
            1,
            1,
        ):  # how it writes a matmul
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
        padding = (0, (kernel_h - height) % strides[0], 0, (kernel_w - width) % strides[1])
        stride = strides[0] if strides[0] == strides[1] else strides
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
        if kind not in OPS:
            raise unknown("op", self.cells["op"], OPS)
        layer = self.product() if kind == "linear" else self._windowed(kind)
        self._require_all_read(kind, layer)
        return layer

    def _require_all_read(self, kind: str, layer: TableLayer) -> None:
        """A cell that does not apply to the op may only say what is so anyway."""
        implied = dict.fromkeys(_ONE_IS_NEUTRAL, 1)
        implied |= {"channels": layer.x[1], "filters": layer.result[1]}
        for column, cell in self.cells.items():
            if column in self.read or PLACEHOLDER.fullmatch(cell):
                continue
            if column == "bias" and not self.switch(column, False):
                continue
            if column == "bias" or set(self.numbers(column, 0, 0)) - {0, implied.get(column)}:
                raise ArgumentError(
                    f"{column} is {shown(cell)}, but does not apply to a {kind}; leave it empty"
                )

    def _pair(self, column: str) -> Sizes:
        if column not in self.cells:
            raise _missing(column)
        return per_axis(column, self.numbers(column, 1), 2)

    def _kernel(self) -> Sizes:
        if "kernel" not in self.cells:
            return self.number("kernel_h"), self.number("kernel_w")
        kernel = self._pair("kernel")
        for column, side in zip(("kernel_h", "kernel_w"), kernel, strict=True):
            if self.number(column, side) != side:
                raise ArgumentError(
                    f"kernel is {shown(self.cells['kernel'])}, but {column} is "
                    f"{shown(self.cells[column])}; give only one of them"
                )
        return kernel

    def _windowed(self, kind: str) -> TableLayer:
        x = (self.batch, self.number("channels"), self.number("height"), self.number("width"))
        if kind == "maxpool":
            return self._pool(x, self._kernel())
        return self._conv(x, self._kernel(), kind == "conv_transpose")

    def _pool(self, x: Sizes, kernel: Sizes) -> TableLayer:
        stride = self._pair("stride") if "stride" in self.cells else kernel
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
