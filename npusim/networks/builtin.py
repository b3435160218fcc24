"""The built-in networks on 224 x 224 images, with torchvision's layer names."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from math import prod

from npusim.ops import ConvolutionBackward

from .model import Conv, Model, Node, Pool, Product, Sizes


class _Stack:
    """Follows the activation's shape as layers are added."""

    def __init__(self, batch: int, dtype: str) -> None:
        self.shape: Sizes = (batch, 3, 224, 224)
        self.dtype = dtype
        self.nodes: list[Node] = []
        self.skipped: Counter[str] = Counter()

    def conv(
        self,
        name: str,
        filters: int,
        kernel: int,
        stride: int = 1,
        pad: int | None = None,
        groups: int = 1,
        then: tuple[str, ...] = ("BatchNorm", "ReLU"),
    ) -> None:
        pad, mask = kernel // 2 if pad is None else pad, (True, True, "BatchNorm" not in then)
        op = ConvolutionBackward(stride, pad, groups=groups, output_mask=mask)
        conv = Conv(
            name, self.shape, (filters, self.shape[1] // groups, kernel, kernel), op, self.dtype
        )
        self.nodes.append(conv)
        self.shape = conv.y
        self.skipped.update(then)

    def pool(self, name: str, pad: int) -> None:
        pool = Pool(name, self.shape, (3, 3), (2, 2), (pad,) * 4, self.dtype)
        self.nodes.append(pool)
        self.shape = pool.y

    def average(self) -> None:
        self.shape = self.shape[:2]
        self.skipped["AveragePool"] += 1

    def linear(self, name: str, features: int, *then: str) -> None:
        self.nodes.append(Product(name, self.shape[0], features, prod(self.shape[1:]), self.dtype))
        self.shape = (self.shape[0], features)
        self.skipped.update(("BiasAdd", *then))


def _alexnet(net: _Stack) -> None:
    conv = partial(net.conv, then=("ReLU",))
    conv("features.0", 64, 11, 4, 2)
    net.pool("features.2", 0)
    conv("features.3", 192, 5)
    net.pool("features.5", 0)
    for index, filters in ((6, 384), (8, 256), (10, 256)):
        conv(f"features.{index}", filters, 3)
    net.pool("features.12", 0)
    net.linear("classifier.1", 4096, "ReLU", "Dropout")
    net.linear("classifier.4", 4096, "ReLU", "Dropout")
    net.linear("classifier.6", 1000)


def _resnet(blocks: tuple[int, ...], bottleneck: bool, net: _Stack) -> None:
    net.conv("conv1", 64, 7, 2)
    net.pool("maxpool", 1)
    for stage, count in enumerate(blocks):
        for block in range(count):
            name, width, before = f"layer{stage + 1}.{block}", 64 << stage, net.shape
            stride = 2 if stage and not block else 1
            convs = (
                [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
                if bottleneck
                else [(width, 3, stride), (width, 3, 1)]
            )
            for index, sizes in enumerate(convs, 1):
                net.conv(f"{name}.conv{index}", *sizes)
            if net.shape != before:
                net.shape = before
                net.conv(f"{name}.downsample.0", convs[-1][0], 1, stride, then=("BatchNorm",))
            net.skipped["Add"] += 1
    net.average()
    net.linear("fc", 1000)


def _mobilenet_v2(net: _Stack) -> None:
    net.conv("features.0.0", 32, 3, 2)
    stages = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
    blocks = [
        (filters, 1 if i else stride) for filters, count, stride in stages for i in range(count)
    ]
    for index, (filters, stride) in enumerate(blocks, 1):
        name, before, expands = f"features.{index}.conv", net.shape, int(index > 1)
        if expands:
            net.conv(f"{name}.0.0", 6 * before[1], 1)
        net.conv(f"{name}.{expands}.0", net.shape[1], 3, stride, groups=net.shape[1])
        net.conv(f"{name}.{expands + 1}", filters, 1, then=("BatchNorm",))
        net.skipped.update(["Add"] if net.shape == before else [])
    net.conv("features.18.0", 1280, 1)
    net.average()
    net.linear("classifier.1", 1000, "Dropout")


def _vit_b16(net: _Stack) -> None:
    batch, tokens, width, heads = net.shape[0], 197, 768, 12
    net.conv("conv_proj", width, 16, 16, 0, then=())
    # Pre-dilated by 16, the unused gradient of the image would outweigh all the rest.
    net.nodes[0] = net.nodes[0].without_input_gradient()
    net.shape = (batch * tokens, width)
    for index in range(12):
        name = f"encoder.layers.encoder_layer_{index}"
        net.linear(f"{name}.self_attention.in_proj", 3 * width, "LayerNorm", "Softmax")
        head = partial(
            Product, m=tokens, dtype=net.dtype, batch=(batch * heads,), weight_rows=False
        )
        net.nodes.append(head(f"{name}.self_attention.scores", n=tokens, k=width // heads))
        net.nodes.append(head(f"{name}.self_attention.values", n=width // heads, k=tokens))
        net.shape = (batch * tokens, width)
        net.linear(f"{name}.self_attention.out_proj", width, "Add")
        net.linear(f"{name}.mlp.0", 4 * width, "LayerNorm", "GELU")
        net.linear(f"{name}.mlp.3", width, "Add")
    net.shape = (batch, width)
    net.linear("heads.head", 1000, "LayerNorm")


BUILT_IN: dict[str, Callable[[_Stack], None]] = {
    "alexnet": _alexnet,
    "resnet18": partial(_resnet, (2, 2, 2, 2), False),
    "resnet50": partial(_resnet, (3, 4, 6, 3), True),
    "mobilenet_v2": _mobilenet_v2,
    "vit_b16": _vit_b16,
}


def built_in(name: str, batch: int | None, dtype: str | None) -> Model:
    net = _Stack(batch or 1, dtype or "float16")
    BUILT_IN[name](net)
    return Model(net.nodes, net.skipped)
