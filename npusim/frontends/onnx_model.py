"""ONNX models. Only their shapes are read, so the weights need not be there."""

import re
from collections import Counter
from math import prod
from typing import Any

import numpy as np

from npusim import ops
from npusim.base import limits
from npusim.base.errors import ArgumentError, import_extra, shown
from npusim.base.files import PathLike, read_bytes
from npusim.isa.spec import ceil_div
from npusim.ops.operators.pooling import ceil_padding
from npusim.ops.strides import Sizes

from .model import Model
from .table_model import TableLayer, table_model

_DTYPES = {1: "float32", 10: "float16", 16: "bfloat16", 17: "float8_e4m3fn"}
_FREE = {"Constant", "Identity", "Reshape", "Flatten", "Shape", "Squeeze", "Unsqueeze"}


def read_onnx(path: PathLike, batch: int | None, dtype: str | None) -> Model:
    onnx, data = import_extra("onnx", "onnx"), read_bytes(path, limits.ONNX_FILE_BYTES)
    try:
        model = onnx.load_model_from_string(data)
        if model.functions:
            model = import_extra("onnx.inliner", "onnx").inline_local_functions(model)
        reader = _Reader(onnx, model, batch, dtype)
    except Exception as error:  # protobuf and onnx raise many kinds
        raise ArgumentError(
            f"{path} is not an ONNX model that can be read: {shown(str(error))}"
        ) from None
    nodes: list[TableLayer] = []
    skipped: Counter[str] = Counter()
    for index, node in enumerate(model.graph.node):
        name = _layer_name(node, index)
        try:
            layer = reader.layer(node, name)
            if layer:
                layer.result  # noqa: B018
        except (ValueError, IndexError, TypeError, ZeroDivisionError) as error:
            reason = (
                error
                if isinstance(error, ArgumentError)
                else "its inputs or attributes are malformed"
            )
            raise ArgumentError(f"{path}, node {shown(name)}: {reason}") from None
        if layer:
            nodes.append(layer)
        elif node.op_type not in _FREE and reader.live.intersection(node.output):
            skipped[str(node.op_type)] += 1
    found = table_model(nodes)
    found.draft.skipped = skipped
    return found


def _layer_name(node: Any, index: int) -> str:
    """PyTorch's module name, where its exporter left it."""
    if scoped := re.fullmatch(r"/(.+)/\w+", str(node.name)):
        parts = scoped[1].split("/")
        return ".".join(
            a for a, b in zip(parts, [*parts[1:], ""], strict=True) if not b.startswith(a + ".")
        )
    if (
        re.fullmatch(r"(node_.*)?", str(node.name))
        and len(node.input) > 1
        and str(node.input[1]).endswith(".weight")
    ):
        return str(node.input[1]).removesuffix(".weight")
    return str(node.name) or f"{node.op_type}_{index}"


class _Reader:
    """Infers shapes at the model's own batch, which reshapes may bake in, then scales them."""

    def __init__(self, onnx: Any, model: Any, batch: int | None, dtype: str | None) -> None:
        self.onnx, self.dtype, graph = onnx, dtype, model.graph
        self.shapes: dict[str, tuple[Any, ...]] = {t.name: tuple(t.dims) for t in graph.initializer}
        inputs = [
            v for v in graph.input if v.name not in self.shapes and v.type.tensor_type.shape.dim
        ]
        if not inputs:
            raise ValueError("its graph has no input with a shape")
        self.live = {inputs[0].name}  # tensors that depend on the data, and so grow with the batch
        for value in inputs:
            first = value.type.tensor_type.shape.dim[0]
            if first.dim_value < 1:
                first.dim_value = batch or 1
                self.live.add(value.name)
        self.own_batch = inputs[0].type.tensor_type.shape.dim[0].dim_value
        self.batch = batch or self.own_batch
        for node in graph.node:
            if self.live.intersection(node.input):
                self.live.update(node.output)
        for tensor in graph.initializer:
            if prod(tensor.dims) > 1024:  # weights, which inference would only copy
                tensor.ClearField("raw_data")
        self.types: dict[str, int] = {}
        self._note_shapes(onnx.shape_inference.infer_shapes(model, data_prop=True).graph)

    def _note_shapes(self, graph: Any) -> None:
        for value in (*graph.input, *graph.value_info, *graph.output):
            tensor = value.type.tensor_type
            self.types[value.name] = tensor.elem_type
            if tensor.HasField("shape"):
                self.shapes.setdefault(
                    value.name, tuple(d.dim_value or d.dim_param or "?" for d in tensor.shape.dim)
                )

    def _shape(self, name: str) -> Sizes:
        shape = self.shapes.get(name)
        if shape is None or not all(isinstance(n, int) and n > 0 for n in shape):
            raise ArgumentError(
                f"the shape of {shown(name)} is {shape or 'unknown'}; export with fixed sizes but "
                "for the batch"
            )
        return shape

    def _scaled(self, size: int) -> int:
        return int(ceil_div(size * self.batch, self.own_batch))

    def layer(self, node: Any, name: str) -> TableLayer | None:
        build = {
            "Conv": self._conv,
            "ConvTranspose": self._conv,
            "MaxPool": self._pool,
            "Gemm": self._product,
            "MatMul": self._product,
        }
        if (
            node.op_type not in build
            or node.domain not in ("", "ai.onnx")
            or not self.live.intersection(node.input)
        ):
            return None
        attributes = {a.name: self.onnx.helper.get_attribute_value(a) for a in node.attribute}
        dtype = self.dtype or _DTYPES.get(self.types.get(node.input[0], 1))
        if dtype is None:
            raise ArgumentError("its type is none that the chips have; give dtype, such as float16")
        return build[node.op_type](node, name, attributes, dtype)

    def _image(self, node: Any) -> Sizes:
        x = self._shape(node.input[0])
        return (self._scaled(x[0]), *x[1:])

    def _conv(self, node: Any, name: str, attributes: dict[str, Any], dtype: str) -> TableLayer:
        x, w, transposed = (
            self._image(node),
            self._shape(node.input[1]),
            node.op_type == "ConvTranspose",
        )
        stride, dilation, pads = _window(attributes, x[2:], w[2:], transposed)
        groups, extra = attributes.get("group", 1), attributes.get("output_padding", 0)
        op: ops.Op = ops.Convolution(stride, pads, dilation, groups)
        if transposed:
            op = ops.ConvolutionTranspose(stride, pads, dilation, groups, output_padding=extra)
        bias = (w[1] * groups if transposed else w[0]) * any(node.input[2:])
        return TableLayer(name, op, dtype, x, w, bias, True)

    def _pool(
        self, node: Any, name: str, attributes: dict[str, Any], dtype: str
    ) -> TableLayer | None:
        x, kernel = self._image(node), tuple(attributes.get("kernel_shape", ()))
        stride, dilation, pads = _window(attributes, x[2:], kernel, False)
        if len(kernel) > 2 or max(dilation) > 1:
            return None
        if len(kernel) == 1:
            x, kernel, stride, pads = (*x[:2], 1, x[2]), (1, *kernel), (1, *stride), (0, 0, *pads)
        pads = ceil_padding(x[2:], kernel, stride, pads) if attributes.get("ceil_mode") else pads
        return TableLayer(name, ops.MaxPool(kernel, stride, pads), dtype, x, (), 0, True)

    def _product(self, node: Any, name: str, attributes: dict[str, Any], dtype: str) -> TableLayer:
        a, b = self._shape(node.input[0]), self._shape(node.input[1])
        a = (1, *a) if len(a) == 1 else a[::-1] if attributes.get("transA") else a
        b = (*b, 1) if len(b) == 1 else b[::-1] if attributes.get("transB") else b
        if len(b) == 2 and node.input[0] in self.live:
            # Exporters turn a Linear's weight round for MatMul; in training it is stored [n, k].
            rows = (
                bool(attributes.get("transB"))
                if node.op_type == "Gemm"
                else node.input[1] not in self.live
            )
            x, w = (self._scaled(prod(a[:-1])), b[0]), b[::-1] if rows else b
            return TableLayer(name, ops.MatMul(transpose_b=rows), dtype, x, w, 0, True)
        batch = self._scaled(prod(np.broadcast_shapes(a[:-2], b[:-2])))
        return TableLayer(
            name, ops.MatMul(), dtype, (batch, *a[-2:]), (batch, a[-1], b[-1]), 0, True
        )


def _window(
    attributes: dict[str, Any], sizes: Sizes, kernel: Sizes, transposed: bool
) -> tuple[Sizes, Sizes, Sizes]:
    """Stride, dilation, and padding as (begin, end) of each axis."""
    rank, auto = len(sizes), attributes.get("auto_pad", b"NOTSET")
    stride, dilation = (
        tuple(attributes.get(name, [1] * rank)) for name in ("strides", "dilations")
    )
    given, extra = (
        attributes.get("pads", [0] * 2 * rank),
        attributes.get("output_padding", [0] * rank),
    )
    pads: list[int] = []
    for axis, (n, k, s, d) in enumerate(zip(sizes, kernel, stride, dilation, strict=True)):
        reach = d * (k - 1) + 1
        if transposed and ("output_shape" in attributes or auto.startswith(b"SAME")):
            out = attributes["output_shape"][axis - rank] if "output_shape" in attributes else n * s
            total = (n - 1) * s + reach + extra[axis] - out
        elif auto.startswith(b"SAME"):
            total = max(0, (ceil_div(n, s) - 1) * s + reach - n)
        else:
            pads += given[axis], given[axis + rank]
            continue
        pads += (total // 2, total - total // 2)[:: 1 if auto == b"SAME_UPPER" else -1]
    return stride, dilation, tuple(pads)
