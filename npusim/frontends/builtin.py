"""The built-in networks on 224 x 224 images, with torchvision's layer and parameter names."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

from npusim import ops
from npusim.isa.dtypes import SIZES
from npusim.isa.spec import TensorSpec
from npusim.ops.operators.basic import cast_to
from npusim.ops.operators.op import Op, Value

from .model import Mode, Model, max_pool

CLASSES = 1000


class Layers:
    """Each method adds a layer to the model, and gives its result."""

    def __init__(self, model: Model, dtype: str, mode: Mode) -> None:
        self.model, self.draft, self.dtype = model, model.draft, dtype
        self.training = mode != "inference"
        # Among ops timed alone, attention is its matmuls. The fused kernel takes no 8-bit type.
        self.fuses_attention = mode != "alone" and SIZES[dtype] > 1

    def light(self, name: str, kind: str, op: Op, *inputs: Any) -> Any:
        """An op that a network without a step only counts, as a `kind`."""
        self.draft.layer = name
        self.model.light.update([kind] if kind else [])
        return op(*inputs)

    def _weights(
        self, name: str, shape: tuple[int, ...], bias: bool, dot: str = "."
    ) -> list[Value]:
        self.draft.layer = name
        shapes = {"weight": shape, "bias": shape[:1]} if bias else {"weight": shape}
        return [self.model.parameter(name + dot + k, s, self.dtype) for k, s in shapes.items()]

    def conv(
        self,
        name: str,
        x: Value,
        filters: int,
        kernel: int,
        stride: int = 1,
        pad: int | None = None,
        *,
        groups: int = 1,
        bias: bool = False,
    ) -> Any:
        weights = self._weights(name, (filters, x.shape[1] // groups, kernel, kernel), bias)
        op = ops.Convolution(stride, kernel // 2 if pad is None else pad, groups=groups)
        return op(cast_to(x, self.dtype), *weights)

    def linear(self, name: str, x: Value, features: int, dot: str = ".") -> Any:
        weights = self._weights(name, (features, x.shape[1]), True, dot)
        return self.light(name, "BiasAdd", ops.MatMul(transpose_b=True), x, *weights)

    def batch_norm(self, name: str, x: Value) -> Any:
        draft, spec = self.draft, TensorSpec(x.shape[1:2], "float32")
        scales = [self.model.parameter(f"{name}.{kind}", spec.shape) for kind in ("weight", "bias")]
        running = [draft.input(f"{name}.running_{kind}", spec) for kind in ("mean", "var")]
        self.model.buffers += [value.name for value in running]
        if not self.training:
            return self.light(name, "BatchNorm", ops.BatchNorm(False), x, *scales, *running)[0]
        count = draft.input(f"{name}.num_batches_tracked", TensorSpec((), "int64"))
        y, _, _, *new = self.light(name, "BatchNorm", ops.BatchNorm(), x, *scales, *running)
        changed = zip((*running, count), (*new, ops.Add()(count, 1)), strict=True)
        draft.outputs |= {old.name: value.name for old, value in changed}
        return y

    def layer_norm(self, name: str, x: Value) -> Any:
        scales = [self.model.parameter(f"{name}.{k}", x.shape[-1:]) for k in ("weight", "bias")]
        return self.light(name, "LayerNorm", ops.LayerNorm(eps=1e-6), x, *scales)[0]

    def relu(self, name: str, x: Value) -> Any:
        return self.light(name, "ReLU", ops.Relu(), x)

    def add(self, name: str, a: Value, b: Value) -> Any:
        return self.light(name, "Add", ops.Add(), a, b)

    def dropout(self, name: str, x: Value, p: float) -> Any:
        if not self.training:
            return x
        return self.light(name, "Dropout", ops.Dropout(p, seed=len(self.draft.nodes)), x)[0]

    def pool(self, name: str, x: Value, pad: int) -> Any:
        self.draft.layer = name
        return max_pool(ops.MaxPool((3, 3), (2, 2), (pad,) * 4), x)

    def average(self, x: Value) -> Any:
        return self.light("avgpool", "AveragePool", ops.ReduceMean((2, 3)), x)


def alexnet(net: Layers, x: Value) -> Any:
    convs: dict[int, Any] = {0: (64, 11, 4, 2), 3: (192, 5), 6: (384, 3), 8: (256, 3), 10: (256, 3)}
    for index, sizes in convs.items():
        x = net.relu(f"features.{index + 1}", net.conv(f"features.{index}", x, *sizes, bias=True))
        x = net.pool(f"features.{index + 2}", x, 0) if index in (0, 3, 10) else x
    x = ops.Reshape((x.shape[0], prod(x.shape[1:])))(x)
    for index in (0, 3):
        x = net.linear(f"classifier.{index + 1}", net.dropout(f"classifier.{index}", x, 0.5), 4096)
        x = net.relu(f"classifier.{index + 2}", x)
    return net.linear("classifier.6", x, CLASSES)


def resnet(blocks: tuple[int, ...], bottleneck: bool, net: Layers, x: Value) -> Any:
    x = net.relu("relu", net.batch_norm("bn1", net.conv("conv1", x, 64, 7, 2)))
    x = net.pool("maxpool", x, 1)
    for stage, count in enumerate(blocks):
        for block in range(count):
            width, stride = 64 << stage, 2 if stage and not block else 1
            basic = [(width, 3, stride), (width, 3, 1)]
            narrowed = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            x = _residual(net, f"layer{stage + 1}.{block}", x, narrowed if bottleneck else basic)
    return net.linear("fc", net.average(x), CLASSES)


def _residual(net: Layers, name: str, x: Value, convs: list[tuple[int, int, int]]) -> Any:
    """`convs` are each one's filters, kernel and stride."""
    y = x
    for index, sizes in enumerate(convs, 1):
        y = net.relu(f"{name}.relu", y) if index > 1 else y
        y = net.batch_norm(f"{name}.bn{index}", net.conv(f"{name}.conv{index}", y, *sizes))
    if y.shape != x.shape:
        stride = max(stride for _, _, stride in convs)
        x = net.conv(f"{name}.downsample.0", x, y.shape[1], 1, stride)
        x = net.batch_norm(f"{name}.downsample.1", x)
    return net.relu(f"{name}.relu", net.add(name, y, x))


def mobilenet_v2(net: Layers, x: Value) -> Any:
    def unit(name: str, x: Value, filters: int, kernel: int, stride: int, groups: int = 1) -> Any:
        x = net.conv(f"{name}.0", x, filters, kernel, stride, groups=groups)
        return net.light(f"{name}.2", "ReLU", ops.HardTanh(0, 6), net.batch_norm(f"{name}.1", x))

    x = unit("features.0", x, 32, 3, 2)
    stages = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
    blocks = [(width, 1 if i else stride) for width, count, stride in stages for i in range(count)]
    for index, (filters, stride) in enumerate(blocks, 1):
        name, expands = f"features.{index}.conv", int(index > 1)
        y = unit(f"{name}.0", x, 6 * x.shape[1], 1, 1) if expands else x
        y = unit(f"{name}.{expands}", y, y.shape[1], 3, stride, groups=y.shape[1])
        y = net.conv(f"{name}.{expands + 1}", y, filters, 1)
        y = net.batch_norm(f"{name}.{expands + 2}", y)
        x = net.add(f"features.{index}", x, y) if y.shape == x.shape else y
    x = net.average(unit("features.18", x, 1280, 1, 1))
    return net.linear("classifier.1", net.dropout("classifier.0", x, 0.2), CLASSES)


def vit(patch: int, depth: int, width: int, heads: int, net: Layers, x: Value) -> Any:
    """The tokens are rows of one matrix, a token's images together, so that heads are views."""
    batch = x.shape[0]
    net.model.fixed.add(0)  # pre-dilated by 16, the image's gradient would outweigh all the rest
    x = net.conv("conv_proj", x, width, patch, patch, 0, bias=True)
    x = ops.Permute((2, 0, 1))(ops.Reshape((batch, width, -1))(x))
    net.draft.layer, tokens = "encoder", x.shape[0] + 1
    first = net.model.parameter("class_token", (1, 1, width), net.dtype)
    places = net.model.parameter("encoder.pos_embedding", (1, tokens, width), net.dtype)
    x = ops.Concat(0)(ops.Expand((1, batch, width))(first), x)
    x = ops.Reshape((-1, width))(ops.Add()(x, ops.Permute((1, 0, 2))(places)))
    for index in range(depth):
        name = f"encoder.layers.encoder_layer_{index}"
        y = _attention(
            net, f"{name}.self_attention", net.layer_norm(f"{name}.ln_1", x), batch, heads
        )
        x = net.add(name, x, y)
        y = net.linear(f"{name}.mlp.0", net.layer_norm(f"{name}.ln_2", x), 4 * width)
        y = net.linear(f"{name}.mlp.3", net.light(f"{name}.mlp.1", "GELU", ops.Gelu(), y), width)
        x = net.add(name, x, y)
    return net.linear(
        "heads.head", ops.Slice(0, 0, batch)(net.layer_norm("encoder.ln", x)), CLASSES
    )


def _attention(net: Layers, name: str, x: Value, batch: int, heads: int) -> Any:
    rows, width = x.shape
    tokens, size = rows // batch, width // heads
    packed = net.linear(f"{name}.in_proj", x, 3 * width, dot="_")
    parts = ops.Split((width,) * 3, 1)(packed)
    if net.fuses_attention:
        split = ops.Reshape((tokens, batch, heads, size))
        q, k, v = (ops.Permute((1, 2, 0, 3))(split(part)) for part in parts)
        mixed = ops.Permute((2, 0, 1, 3))(net.light(name, "", ops.Attention(), q, k, v)[0])
    else:
        split = ops.Reshape((tokens, batch * heads, size))
        q, k, v = (ops.Permute((1, 0, 2))(split(part)) for part in parts)
        scaled = net.light(f"{name}.scores", "", ops.Mul(), q, size**-0.5)
        scores = ops.MatMul()(scaled, ops.Permute((0, 2, 1))(k))
        weights = net.light(f"{name}.softmax", "Softmax", ops.Softmax(), scores)
        mixed = ops.Permute((1, 0, 2))(net.light(f"{name}.values", "", ops.MatMul(), weights, v))
    return net.linear(f"{name}.out_proj", ops.Reshape(x.shape)(mixed), width)


BUILT_IN: dict[str, Callable[[Layers, Value], Value]] = {
    "alexnet": alexnet,
    "resnet18": partial(resnet, (2, 2, 2, 2), False),
    "resnet50": partial(resnet, (3, 4, 6, 3), True),
    "mobilenet_v2": mobilenet_v2,
    "vit_b16": partial(vit, 16, 12, 768, 12),
}


def built_in(
    build: Callable[[Layers, Value], Value],
    batch: int | None,
    dtype: str | None,
    side: int = 224,
    mode: Mode = "step",
) -> Model:
    model, batch, dtype = Model(), batch or 1, dtype or "float16"
    images = model.draft.input("input0", TensorSpec((batch, 3, side, side), "float32"))
    model.results = [build(Layers(model, dtype, mode), images)]
    model.batch, model.about = batch, f"batch {batch}, {dtype}"
    return model
