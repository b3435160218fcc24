"""Ops between chips. Each takes one rank's input, and lowers to DMA tasks on the links."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, ClassVar

from npusim.base.errors import ArgumentError, unknown, whole
from npusim.isa.links import STREAMS, Group, Transfer, group_of
from npusim.isa.spec import TensorSpec, ceil_div, logical_shape

from ..kernels import library
from ..kernels.lowering import Lowering
from ..kernels.tensor import Tensor
from .arguments import flag
from .op import Call, Op, Value

_ADDED = ("float16", "bfloat16", "float32", "int8", "int16", "int32", "int64")


@dataclass(frozen=True)
class Collective(Op):
    """Among `ranks` chips whose numbers lie `stride` apart, in a job of so many `chips`."""

    kind: ClassVar[str]
    inputs = ("x",)
    outputs: ClassVar[tuple[str, ...]] = ("y",)
    ranks: int
    stride: int = 1
    chips: int = 0
    stream: str = field(default=STREAMS[0], repr=False)
    pipelined: int = field(default=0, repr=False)  # in chunks, with a matmul of so many MACs
    blocking: bool = field(default=False, repr=False)  # whether compute waits for it at once
    paced: bool = field(default=False, repr=False)  # or for the one before it on its stream
    tag: str = field(default="", repr=False)  # pairs it with its like in other pipeline stages
    kept: bool = field(default=False, repr=False)  # it runs even if nothing reads its result

    def __post_init__(self) -> None:
        self._set(**group_of(self.ranks, self.stride, self.chips)._asdict(), tag=str(self.tag))
        self._set(pipelined=whole("pipelined", self.pipelined, 0, 2**80))
        flags = ("blocking", "paced", "kept")
        self._set(**{name: flag(name, getattr(self, name)) for name in flags})
        if self.stream not in STREAMS:
            raise unknown("stream", self.stream, STREAMS)

    @property
    def _has_effect(self) -> bool:  # type: ignore[override]
        return self.kept

    def _as(self, kind: type["Collective"]) -> Any:
        return kind(**vars(self))

    def _shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(shape)

    def _rows(self, shape: Sequence[int]) -> int:
        if not shape or shape[0] % self.ranks:
            raise ArgumentError(
                f"x has shape {tuple(shape)}, but its first axis must be a multiple of ranks, "
                f"{self.ranks}"
            )
        return shape[0] // self.ranks

    def infer(self, *specs: TensorSpec) -> Sequence[TensorSpec]:
        if len({spec.dtype for spec in specs}) > 1:
            raise ArgumentError(f"the tensors of one {self.label} must have one type")
        return [TensorSpec(self._shape(logical_shape(spec)), spec.dtype) for spec in specs]

    def _lower(self, lowering: Lowering, *tensors: Tensor) -> Sequence[Tensor]:
        sources = [library.dense(lowering, library.plain(lowering, x)) for x in tensors]
        results = list(map(lowering.new, self.infer(*(x.spec for x in sources))))
        pairs = [(x, y) for x, y in zip(sources, results, strict=True) if not x.is_empty]
        if pairs:
            transfer = Transfer(
                self.kind,
                Group(self.ranks, self.stride, max(self.chips, lowering.chips)),
                sources[0].dtype,
                sizes=tuple(max(prod(x.shape), prod(y.shape)) for x, y in pairs),
                stream=self.stream,
                pipelined=self.pipelined,
                blocking=self.blocking,
                paced=self.paced,
                tag=self.tag,
            )
            ends = {f"src{n}": x for n, (x, _) in enumerate(pairs)}
            lowering.launch(
                transfer.code, **ends, **{f"dst{n}": y for n, (_, y) in enumerate(pairs)}
            )
        return results


@dataclass(frozen=True)
class AllReduce(Collective):
    """The sum of all the ranks' tensors."""

    kind = "all_reduce"
    _types = _ADDED

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return [self(call.dy[0])]


@dataclass(frozen=True)
class AllGather(Collective):
    """All the ranks' tensors, joined along the first axis."""

    kind = "all_gather"

    def _shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return self.ranks * (shape[0] if shape else 1), *shape[1:]

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return [self._as(ReduceScatter)(call.dy[0])]


@dataclass(frozen=True)
class ReduceScatter(Collective):
    """Each rank's own part of the sum, along the first axis."""

    kind = "reduce_scatter"
    _types = _ADDED

    def _shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return self._rows(shape), *shape[1:]

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return [self._as(AllGather)(call.dy[0])]


@dataclass(frozen=True)
class AllToAll(Collective):
    """Part n of the first axis goes to rank n, which joins what it gets."""

    kind = "all_to_all"

    def _shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return self._rows(shape) * self.ranks, *shape[1:]

    def gradient(self, call: Call) -> Sequence[Value | None]:
        return [self(call.dy[0])]


@dataclass(frozen=True)
class Bucket(Collective):
    """Several tensors of one type, in one collective."""

    outputs = ("first", "y")
    variadic = True


@dataclass(frozen=True)
class SumBucket(Bucket):
    kind = "all_reduce"


@dataclass(frozen=True)
class ScatterBucket(Bucket):
    """Gives shards: flat, and padded with zeros where the ranks do not divide the elements."""

    kind = "reduce_scatter"

    def _shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return shard_shape(shape, self.ranks)


@dataclass(frozen=True)
class OwnShards(ScatterBucket):
    """Of tensors that every rank has."""

    kind = "shard"


@dataclass(frozen=True)
class GatherBucket(Bucket):
    """From shards to tensors of these shapes."""

    kind = "all_gather"
    shapes: Sequence[Sequence[int]] = ()

    def infer(self, *specs: TensorSpec) -> Sequence[TensorSpec]:
        return [TensorSpec(shape, x.dtype) for shape, x in zip(self.shapes, specs, strict=True)]


def shard_shape(shape: Sequence[int], ranks: int) -> tuple[int, ...]:
    return (ceil_div(prod(shape), ranks),)


@dataclass(frozen=True)
class Send(Op):
    """From each of `width` chips, the first of which is `source`, to its like in another stage."""

    inputs = ("x",)
    outputs = ()
    _has_effect = True
    source: int
    target: int
    width: int
    tag: str

    def transfer(self, kind: str, spec: TensorSpec) -> Transfer:
        sizes, route = (prod(spec.shape),), (self.source, self.target)
        return Transfer(kind, Group(self.width), spec.dtype, sizes, "pp", route=route, tag=self.tag)

    def infer(self, spec: TensorSpec) -> Sequence[TensorSpec]:
        return ()

    def _lower(self, lowering: Lowering, x: Tensor) -> Sequence[Tensor]:
        x = library.dense(lowering, library.plain(lowering, x))
        lowering.launch(self.transfer("send", x.spec).code, src0=x)
        return ()


@dataclass(frozen=True)
class Receive(Op):
    inputs = ()
    send: Send
    spec: TensorSpec

    def infer(self) -> Sequence[TensorSpec]:
        return [self.spec]

    def _lower(self, lowering: Lowering) -> Sequence[Tensor]:
        result = lowering.new(self.spec)
        lowering.launch(self.send.transfer("receive", self.spec).code, dst0=result)
        return [result]
