"""Op: an operator's arguments, its shapes, its gradient, and its expansion or its kernels."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np

from npusim.base.errors import ArgumentError, shown
from npusim.isa.chipfile import load_chip
from npusim.isa.dtypes import FLOATS, SIZES, Array, canonical
from npusim.isa.spec import TensorSpec

from ..kernels.lowering import Lowering
from ..kernels.strides import Sizes
from ..kernels.tensor import Tensor

OPS: dict[str, type["Op"]] = {}  # by the name that a saved network knows them by


def saved_name(kind: type) -> str:
    ours = kind.__module__.startswith("npusim.")
    return kind.__name__ if ours else f"{kind.__module__}.{kind.__qualname__}"


class Recorder(Protocol):
    def apply(self, op: "Op", *inputs: "Input") -> tuple["Value | None", ...]: ...


class Value(NamedTuple):
    """A tensor of a network that is being built. Calling an op on values adds a node."""

    draft: Recorder
    name: str
    spec: TensorSpec

    @property
    def shape(self) -> Sizes:
        return self.spec.shape

    @property
    def dtype(self) -> str:
        return self.spec.dtype


# A vector op also takes plain numbers, and an optional input may be None.
Input: TypeAlias = Value | float | None


class Call(NamedTuple):
    """A node as its gradient sees it. Each field has an entry for each input or output."""

    x: Sequence[Any]
    y: Sequence[Any]
    dy: Sequence[Any]  # None for an output that the loss does not depend on
    needed: Sequence[bool]


class Op:
    """An operator with its arguments. Subclasses are frozen dataclasses.

    One defines `expand`, in terms of other ops, or derives from `VectorOp`.
    """

    inputs: ClassVar[tuple[str, ...]] = ("a",)
    outputs: ClassVar[tuple[str, ...]] = ("b",)
    optional: ClassVar[tuple[str, ...]] = ()  # inputs after the others, which may be left out
    variadic: ClassVar[bool] = False  # whether the last input may be given many times
    _routed: ClassVar[bool] = False
    _updates: ClassVar[bool] = False  # whether its result may take the place of its first input
    _has_effect: ClassVar[bool] = False  # and so it stays, though nothing reads a result of it
    _sums_over_step: ClassVar[bool] = False  # over the data of all micro-batches and replicas
    _types: ClassVar[Sequence[str]] = tuple(SIZES)
    # What `_lower` takes: "views", with any strides and channels first; the same but with the
    # axes "as stored"; "dense" tensors; or "images", which are dense and may be channels last.
    _takes: ClassVar[str] = "dense"

    def __init_subclass__(cls) -> None:
        OPS[saved_name(cls)] = cls

    @property
    def label(self) -> str:
        """What its kernel is called, and the op in a list of those not simulated."""
        return type(self).__name__

    def may_omit(self, name: str) -> bool:
        return name in self.optional

    def infer(self, *specs: Any) -> Sequence[TensorSpec | None]:
        """The outputs' specs. By default, those that lowering gives on a chip that takes all."""
        lowering = Lowering(load_chip("ascend950").replace({"hbm.size": 2**50}))
        results = self._lower(lowering, *(spec and lowering.new(spec) for spec in specs))
        return [tensor and tensor.spec for tensor in results]

    def expand(self, *inputs: Any) -> Any:
        """The outputs, as other ops called on the inputs."""
        raise NotImplementedError

    def gradient(self, call: Call) -> Sequence[Value | None]:
        """The gradient of each input, as other ops. An op that expands need not have one."""
        raise NotImplementedError

    def requires(self, *specs: Any) -> "Mapping[int, Check]":
        """What a run with numbers checks of an input's values, by the input's place."""
        return {}

    def _lower(self, lowering: Lowering, *tensors: Any) -> Sequence[Tensor | None]:
        raise ArgumentError(f"{type(self).__name__} has neither `expand` nor a kernel")

    def __call__(self, *inputs: Input) -> Any:
        """Add the op to the network of its inputs. Gives its output, or a tuple of them."""
        value = next((given for given in inputs if isinstance(given, Value)), None)
        if value is None:
            raise ArgumentError(
                f"{type(self).__name__} is called on a network's values; to compute it, use "
                "npusim.run(op, *inputs)"
            )
        results = value.draft.apply(self, *inputs)
        return results[0] if len(self.outputs) == 1 else results

    def _set(self, **values: Any) -> None:
        """Store normalised arguments, which a frozen dataclass would refuse."""
        vars(self).update(values)


class FloatOp(Op):
    """An op of the cube or of the pooling kernels, which take no integers."""

    _types = tuple(FLOATS)


class Check(Op):
    """A condition on a tensor's values, which the host tests in a run with numbers, untimed."""

    outputs = ()
    _has_effect = True

    def infer(self, *specs: Any) -> Sequence[TensorSpec | None]:
        return ()

    def verify(self, values: Array) -> None:
        """Raise the error that says how the values break it."""
        raise NotImplementedError


def defines(op: Op, method: str) -> bool:
    return getattr(type(op), method) is not getattr(Op, method)


def input_names(op: Op, count: int) -> tuple[str, ...]:
    """The name of each of so many inputs, if the op takes that many."""
    if not isinstance(op, Op):
        raise ArgumentError(
            f"op is {shown(op)}, but must be an op such as ops.ConvolutionBackward()"
        )
    names, least = (*op.inputs, *op.optional), len(op.inputs)
    if op.variadic and count >= least:
        return (*names[:-1], *(f"{names[-1]}{i}" for i in range(count - least + 1)))
    if not least <= count <= len(names):
        more = f", and may take {', '.join(op.optional)}" if op.optional else ""
        count_taken = f"{'at least ' * op.variadic}{least} input{'s' * (least != 1)}"
        raise ArgumentError(
            f"{type(op).__name__} takes {count_taken} "
            f"({', '.join(op.inputs) or 'none'}){more}, not {count}"
        )
    return names[:count]


def input_specs(op: Op, given: Sequence[object]) -> tuple[Any, ...]:
    """The specs of an op's inputs, given as specs or as arrays. None for one left out."""
    return tuple(
        None if value is None and op.may_omit(name) else spec_of(name, value, op._types)
        for name, value in zip(input_names(op, len(given)), given, strict=True)
    )


def spec_of(name: str, value: object, types: Sequence[str] = Op._types) -> TensorSpec:
    if isinstance(value, np.ndarray | np.generic):
        return TensorSpec(value.shape, canonical(value.dtype.name, f"the dtype of {name}", types))
    if not isinstance(value, TensorSpec):
        raise ArgumentError(
            f"{name} is a {type(value).__name__}, but must be a NumPy array or a TensorSpec"
        )
    if value.dtype not in types:
        canonical(value.dtype, f"the dtype of {name}", types)
    return value


def output_names(op: Op, count: int) -> list[str]:
    """If an op gives more outputs than it names, the last name is numbered."""
    if count == len(op.outputs):
        return list(op.outputs)
    *fixed, last = op.outputs
    return [*fixed, *(f"{last}{number}" for number in range(count))][:count]
