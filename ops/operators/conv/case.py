"""One convolution being lowered: its operands in the forms that kernels want, and the launches."""

from npusim.base.errors import ArgumentError
from npusim.isa.code import Code
from npusim.isa.spec import (
    ACTIVATION_FORMATS,
    CHANNELS_LAST,
    WEIGHT_FORMATS,
    TensorSpec,
    from_logical,
    packing,
)
from npusim.ops.kernels import library
from npusim.ops.kernels.compiler.formats import keep_diagonal
from npusim.ops.kernels.compiler.sections import join_in_sequence
from npusim.ops.kernels.conv_shape import ConvShape
from npusim.ops.kernels.cube.bias import Bias
from npusim.ops.kernels.cube.conv import convolution
from npusim.ops.kernels.cube.filter import filter_gradient
from npusim.ops.kernels.lowering import Lowering
from npusim.ops.kernels.tensor import Tensor

from ..precision import precision


class ConvCase:
    """One convolution that is being lowered: its shape, tensors and types."""

    def __init__(
        self,
        lowering: Lowering,
        shape: ConvShape,
        math_type: str,
        tensors: dict[str, Tensor],
        at_least: str = "",
    ) -> None:
        """`at_least` is a type that the inputs are promoted with."""
        if shape.rank == 3 and not lowering.has("conv3d"):
            raise ArgumentError(
                f"{lowering.chip.name} has no 3-D convolution; use 2-D ones, or a chip with the "
                "conv3d feature, such as ascend910b2"
            )
        self.lowering, self.rank = lowering, shape.rank
        dtypes = [tensor.dtype for tensor in tensors.values()]
        self.types = precision(lowering.chip, [*dtypes, at_least or dtypes[0]], math_type, True)
        self.shape, self.given = shape, tensors
        self.transposed = self.deterministic = False
        self.kernels = "Conv3D" if shape.rank == 3 else "Conv2D"
        self._cast: dict[str, Tensor] = {}
        self._laid_out: dict[str, Tensor] = {}

    def make_2d(self) -> None:
        """Give a 1-D case its second axis, as the vendor does."""
        if self.rank == 1:
            shape = self.shape
            as_height = shape.groups > 1 and not self.transposed and shape.dilation != (45,)
            self.shape = shape.with_axis(1 if as_height else 0)
            self.given = {
                name: t.view((*t.shape, 1) if as_height else (*t.shape[:2], 1, t.shape[2]))
                for name, t in self.given.items()
            }

    def restore_rank(self, tensor: Tensor) -> Tensor:
        if self.rank > 1:
            return tensor
        row = library.plain(self.lowering, tensor)
        return row.view((*row.shape[:2], row.shape[2] * row.shape[3]))

    @property
    def channels_first(self) -> bool:
        return not any(
            t.spec.is_fractal or t.spec.format in CHANNELS_LAST for t in self.given.values()
        )

    def cast(self, name: str) -> Tensor:
        if name not in self._cast:
            self._cast[name] = library.cast(self.lowering, self.given[name], self.types.stored)
        return self._cast[name]

    def operand(self, name: str) -> Tensor:
        """An input in the type and the layout that the cube kernels take."""
        if name not in self._laid_out:
            self._laid_out[name] = self.lay_out(
                self.cast(name), self.shape.groups if name == "w" else None
            )
        return self._laid_out[name]

    def lay_out(self, tensor: Tensor, weight_groups: int | None = None) -> Tensor:
        if self.lowering.has("plain_layouts"):
            return library.plain(self.lowering, tensor)
        formats = WEIGHT_FORMATS if weight_groups else ACTIVATION_FORMATS
        return library.to_format(
            self.lowering, tensor, formats[len(tensor.shape)], weight_groups or 1
        )

    def _result(
        self,
        shape: tuple[int, ...],
        dtype: str,
        source: Tensor,
        model: TensorSpec | None,
        groups: int | None,
    ) -> TensorSpec:
        """A kernel's output: blocked like `source`, or straight in `model`'s plain format."""
        if source.spec.is_fractal:
            format = (WEIGHT_FORMATS if groups else ACTIVATION_FORMATS)[len(shape)]
            return TensorSpec(shape, dtype, format, groups=groups or 1, c0=source.spec.c0)
        return from_logical(
            shape, dtype, None if model is None or model.is_fractal else model.format
        )

    def _packed(self, w: TensorSpec, shape: ConvShape, c0: int) -> TensorSpec | None:
        """For plain weights with narrow groups, the layout in which several share a matrix."""
        if w.is_fractal or shape.groups == 1:
            return None
        spec = TensorSpec(
            shape.w, w.dtype, WEIGHT_FORMATS[len(shape.w)], groups=shape.groups, c0=c0
        )
        return spec if packing(spec).per_block > 1 else None

    def _together(self, w: TensorSpec, shape: ConvShape) -> int:
        spec = self._packed(w, shape, w.c0) or w
        return packing(spec).per_block if spec.is_fractal else 1

    def forward(
        self,
        shape: ConvShape,
        x: Tensor,
        w: Tensor,
        model: TensorSpec | None,
        dtype: str = "",
        bias: Tensor | None = None,
    ) -> Tensor:
        y = self.lowering.new(self._result(shape.y, dtype or self.types.stored, x, model, None))
        together = self._together(w.spec, shape)
        row = bias and Bias(bias.dtype, shape.filters, shape.filters // shape.groups * together)
        if bias and row and row.fits(self.lowering.chip):
            self._convolve(self.kernels, shape, y, x, w, False, row, bias=bias)
            return y
        self._convolve(self.kernels, shape, y, x, w, False)
        return library.add_bias(self.lowering, y, bias, 1) if bias else y

    def input_gradient(self, shape: ConvShape, dy: Tensor, w: Tensor, model: TensorSpec) -> Tensor:
        dx = self.lowering.new(self._result(shape.x, self.types.stored, dy, model, None))
        self._convolve(f"{self.kernels}BackpropInput", shape, dx, dy, w, True)
        return dx

    def _convolve(
        self,
        name: str,
        shape: ConvShape,
        dst: Tensor,
        src: Tensor,
        w: Tensor,
        gradient: bool,
        row: Bias | None = None,
        **bias: Tensor,
    ) -> None:
        lowering, first = self.lowering, len(self.lowering.kernels)
        if packed := self._packed(w.spec, shape, w.spec.c0):
            w = library.to_format(lowering, w, packed.format, shape.groups)
        specs = dst.spec, src.spec, w.spec
        codes = convolution(
            name,
            lowering.chip,
            dtype=self.types.cube,
            shape=shape,
            specs=specs,
            gradient=gradient,
            macs=self.shape.macs,
            request=lowering.request,
            count=lowering.candidates,
            bias=row,
        )

        def launch(lowering: Lowering, code: Code) -> None:
            lowering.launch(code, dst=dst, src=src, w=w, **bias)

        launch(lowering, lowering.fastest(codes, launch))
        if packed:
            join_in_sequence(lowering, first, len(lowering.kernels) - first - 1)

    def filter_gradient(
        self, shape: ConvShape, dy: Tensor, x: Tensor, model: TensorSpec | None
    ) -> Tensor:
        lowering, spec = self.lowering, self._result(shape.w, "float32", x, model, shape.groups)
        packed = self._packed(spec, shape, x.spec.c0)
        dw = lowering.new(packed or spec)
        name, specs = f"{self.kernels}BackpropFilter", (dw.spec, dy.spec, x.spec)
        codes = filter_gradient(
            name,
            lowering.chip,
            self.types.cube,
            shape,
            specs,
            lowering.request,
            lowering.candidates,
        )
        # The vendor casts a grouped 16-bit dw before it leaves the fractal layout.
        early = (
            model is not None
            and not (model.is_fractal or lowering.fuse)
            and spec.is_fractal
            and shape.groups > 1
            and model.itemsize == x.spec.itemsize == 2
        )
        # That reads all of the last block, where the kernel writes only the groups that there are.
        gaps = early and shape.groups % packing(spec).per_block

        def launch(lowering: Lowering, code: Code) -> None:
            if code.tiling["split_k"] > 1 or gaps:
                library.write_constant(lowering, "MemSet", dw)
            lowering.launch(code, dw=dw, dy=dy, x=x)

        launch(lowering, lowering.fastest(codes, launch))
        if packed:
            first = len(lowering.kernels) - 1
            dw = library.to_format(lowering, dw, spec.format)
            join_in_sequence(lowering, first)
        if model and model.is_fractal and dw.spec.is_fractal and packing(dw.spec).per_block > 1:
            # The kernel fills whole blocks, products between groups included.
            dw = keep_diagonal(lowering, "MemSet", dw)
        return library.cast(lowering, dw, model.dtype) if model and early else dw
