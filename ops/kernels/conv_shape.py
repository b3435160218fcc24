"""The geometry of a convolution."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from .strides import Sizes, as_3d


class ConvShape(NamedTuple):
    """A forward convolution. A transposed one is described by the forward one that it reverses."""

    batch: int
    channels: int
    filters: int
    groups: int
    input: Sizes
    output: Sizes
    kernel: Sizes
    stride: Sizes
    dilation: Sizes
    before: Sizes  # padding
    after: Sizes

    @property
    def rank(self) -> int:
        return len(self.input)

    @property
    def x(self) -> Sizes:
        return (self.batch, self.channels, *self.input)

    @property
    def y(self) -> Sizes:
        return (self.batch, self.filters, *self.output)

    @property
    def w(self) -> Sizes:
        return (self.filters, self.channels // self.groups, *self.kernel)

    @property
    def macs(self) -> int:
        return self.batch * prod(self.output) * prod(self.w)

    @property
    def reach(self) -> Sizes:
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def unstrided_output(self) -> Sizes:
        """The output's size if the stride were 1."""
        sides = zip(self.input, self.before, self.after, self.reach, strict=True)
        return tuple(n + before + after - reach + 1 for n, before, after, reach in sides)

    def axes(self) -> list[tuple[int, int, int, int, int, int]]:
        """(input, output, kernel, stride, dilation, padding before) of depth, height and width."""
        ones = [
            as_3d(v, 1) for v in (self.input, self.output, self.kernel, self.stride, self.dilation)
        ]
        return list(
            zip(ones[0], ones[1], ones[2], ones[3], ones[4], as_3d(self.before, 0), strict=True)
        )

    def with_axis(self, position: int) -> "ConvShape":
        """The same convolution with one more spatial axis, of size 1."""
        fills = (1, 1, 1, 1, 1, 0, 0)
        grown = [
            (*v[:position], fill, *v[position:]) for v, fill in zip(self[4:], fills, strict=True)
        ]
        return ConvShape(*self[:4], *grown)

    def unstrided(self, input: Sizes, output: Sizes) -> "ConvShape":
        """The same filters with stride 1 and no padding, on other sizes."""
        zeros = (0,) * self.rank
        return self._replace(
            input=input, output=output, stride=(1,) * self.rank, before=zeros, after=zeros
        )

    def describe(self) -> str:
        pads = [side for pair in zip(self.before, self.after, strict=True) for side in pair]
        dilation = f", dilation {brief(self.dilation)}" if max(self.dilation) > 1 else ""
        return (
            f"a {'x'.join(map(str, self.kernel))} kernel, stride {brief(self.stride)}{dilation} "
            f"and padding {brief(self.before if self.before == self.after else pads)}"
        )


def brief(values: Sequence[int]) -> str:
    return str(values[0]) if len(set(values)) == 1 else str(tuple(values))
